"""Writes the nodes of a quantised graph again, with a float in the place of each rounded value.

Nothing is taken on trust. Integers that are read with another scale or zero point than they were
written with become floats that are off by just as much. `float_operators.py` has each operator.
"""

from __future__ import annotations

from collections import ChainMap
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, Hashable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ...core.tensors import Array
from .codes import Codes, limits_of, width_of
from .graph import OnnxGraph, inline, subgraphs

# These only pick or move values, so a quantiser has them work on integers. With each are the inputs
# that hold those, or None for all.
MOVERS: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Gather", "GatherElements", "Slice", "Split", "Resize", "MaxPool"), (0,)),
    **dict.fromkeys(("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten"), (0,)),
    **dict.fromkeys(("Identity", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"), (0,)),
    "Pad": (0, 2),
    "Concat": None,
}
_KEEP_THE_FLOOR = {*MOVERS, "ReduceMean", "AveragePool", "GlobalAveragePool"} - {"Pad", "Concat"}
_FLOORS = {"Erf": -1.0, "Tanh": -1.0, **dict.fromkeys(("Relu", "Softmax", "Sigmoid", "Sqrt"), 0.0)}
_FLOORS.update(dict.fromkeys(("HardSigmoid", "Exp", "Abs"), 0.0))
_ALMOST_ZERO = -1e-6  # a stored 1 may come back from its code an ulp short


class NoFloatForm(ValueError):
    """Says what in the graph cannot be written in floats."""


class Grid(NamedTuple):
    """The names of a scale and a zero point, which may be empty, and how they are laid out."""

    scale: str
    zero: str = ""
    axis: int = 1
    block: int = 0


class _Unrounded(NamedTuple):
    """The floats that a value of integers would have been rounded from, and onto which grid."""

    floats: str
    grid: Grid


@dataclass
class _Scope:
    """The graph, or a body of an If or a Loop. A body sees what is around it, and is not seen."""

    nodes: list[Any] = field(default_factory=list)  # the new ones
    # By the name of a value in the file.
    users: dict[str, list[Any]] = field(default_factory=dict)
    makers: ChainMap[str, Any] = field(default_factory=ChainMap)
    stored: ChainMap[str, Array] = field(default_factory=ChainMap)  # in bodies
    aliases: ChainMap[str, str] = field(default_factory=ChainMap)
    unrounded: ChainMap[str, _Unrounded] = field(default_factory=ChainMap)
    read: ChainMap[Hashable, str] = field(default_factory=ChainMap)  # also by the grid

    def inner(self) -> _Scope:
        known = {name: value for name, value in vars(self).items() if isinstance(value, ChainMap)}
        children: dict[str, Any] = {name: value.new_child() for name, value in known.items()}
        return _Scope(**children)


class Rewriter:
    """`clips` and `shows_ranges` are as in `Adapter.unrounded`."""

    def __init__(
        self, graph: OnnxGraph, clips: Mapping[str, Sequence[float]], shows_ranges: bool
    ) -> None:
        self._graph, self._clips, self._shows_ranges = graph, clips, shows_ranges
        self.constants: dict[str, Array] = {}  # those that the new nodes need
        self.weights: dict[str, Callable[[], Codes]] = {}  # of those, the ones that were rounded
        self.ranges: dict[str, tuple[float, float, float]] = {}  # the lowest, highest and step
        self.integers: set[str] = set()  # the rounded values, which no new node makes
        self._taken = {*graph.stored, *graph.inputs, *graph.makers}
        self._floors: dict[str, float] = {}
        self._scope = _Scope()

    @contextmanager
    def scope(self, nodes: Sequence[Any], stored: Sequence[Any] = ()) -> Iterator[list[Any]]:
        """For the nodes of a graph or a body. It gives the list that the new ones are added to."""
        import onnx

        outer, self._scope = self._scope, self._scope.inner()
        for tensor in stored:
            inline(self._graph.path, tensor)
            self._scope.stored[tensor.name] = onnx.numpy_helper.to_array(tensor)
        for node in nodes:
            self._taken.update(node.output)
            self._scope.makers.update(dict.fromkeys(node.output, node))
            for name in node.input:
                self._scope.users.setdefault(name, []).append(node)
        yield self._scope.nodes
        self._scope = outer

    def is_stored(self, name: str) -> bool:
        return name in self._scope.stored or name in self.constants or name in self._graph.stored

    def value(self, name: str) -> Array:
        if not self.is_stored(name):
            raise NoFloatForm(f"{name!r} is computed, where a stored value was expected")
        known = self._scope.stored.get(name, self.constants.get(name))
        return self._graph.value(name) if known is None else known

    def maker(self, name: str) -> Any:
        """The file's node that makes a value, or None."""
        return self._scope.makers.get(name)

    def sole_user(self, name: str, operator: str) -> Any:
        """The file's one node that takes a value, if it has this operator. Or else None."""
        users = self._scope.users.get(name, [])
        is_sole = len(users) == 1 and name not in self._graph.outputs
        return users[0] if is_sole and users[0].op_type == operator else None

    def alias(self, name: str, floats: str) -> None:
        self._scope.aliases[name] = floats

    def resolved(self, name: str) -> str:
        return self._scope.aliases.get(name, name)

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def add(
        self,
        operator: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        like: Any,
        *,
        attributes: Sequence[Any] = (),
        domain: str = "",
    ) -> None:
        """A node that has the name and the annotations of the file's node `like`."""
        node = type(like)()
        node.CopyFrom(like)
        node.op_type, node.domain = operator, domain
        node.input[:] = map(self.resolved, inputs)
        while node.input and not node.input[-1]:
            node.input.pop()
        node.output[:] = outputs
        del node.attribute[:]
        node.attribute.extend(attributes)
        self.keep(node)

    def keep(self, node: Any) -> None:
        self._scope.nodes.append(node)
        if node.output and not subgraphs(node):
            self._floors[node.output[0]] = self._floor_of(node)

    def step(self, operator: str, inputs: Sequence[str], like: Any) -> str:
        """One more node at the place of `like`. It gives the name of the result."""
        result = self.fresh(f"{inputs[0]}_{operator}")
        self.add(operator, inputs, [result], like)
        self._scope.nodes[-1].name = self.fresh(f"{like.name or like.output[0]}/{operator}")
        return result

    def number(self, value: float, dtype: Any) -> str:
        name = self.fresh(f"const_{len(self.constants)}")
        self.constants[name] = np.array(value, dtype)
        return name

    def weight(self, name: str, codes: Callable[[], Codes]) -> str:
        """Stored integers as floats, under the name that they had before they were quantised."""
        stem = name[: -len("_quantized")] if name.endswith("_quantized") else name
        reader = self.sole_user(name, "DequantizeLinear")
        if reader is None or reader.output[0] != stem or stem in self.constants:
            stem = self.fresh(stem)
        self.constants[stem], self.weights[stem] = codes().floats(), codes
        return stem

    def codes(self, stored: Array, grid: Grid) -> Callable[[], Codes]:
        scale, zero = self.value(grid.scale), self._zero(grid)
        return partial(Codes.on_grid, stored, scale, zero, grid.axis, grid.block)

    def write(self, integers: str, floats: str, grid: Grid, like: Any) -> None:
        """Note that the file's node `like` would round `floats` onto the grid, to `integers`."""
        floats = self.resolved(floats)
        self.integers.add(integers)
        if self.is_stored(grid.scale) and not self.is_stored(floats):
            floats = self._within_range(floats, grid, like)
        self._scope.unrounded[integers] = _Unrounded(floats, grid)

    def read(self, integers: str, grid: Grid, like: Any) -> str:
        """The floats that the file's node `like` gets from these integers, but for rounding."""
        key = integers, self._identity(grid)
        if key not in self._scope.read:
            self._read_anew(integers, grid, like)
        return self._scope.read[key]

    def own_grid(self, integers: str) -> Grid | None:
        """That onto which a value was rounded. None for one that never was."""
        while integers not in self._scope.unrounded:
            maker = self.maker(integers)
            if maker is None or maker.op_type not in MOVERS:
                return None
            integers = maker.input[0]
        return self._scope.unrounded[integers].grid

    def _read_anew(self, integers: str, grid: Grid, like: Any) -> None:
        identity, maker = self._identity(grid), self.maker(integers)
        if self.is_stored(integers):
            floats = self.weight(integers, self.codes(self.value(integers), grid))
        elif integers in self._scope.unrounded:
            floats = self._regridded(self._scope.unrounded[integers], grid, like)
        elif maker is not None and maker.op_type in MOVERS:
            moved = self._moved(maker, grid, like)
            self._scope.read.update({(name, identity): new for name, new in moved.items()})
            return
        else:  # they were never floats, as the bytes of a picture
            floats = self.fresh(f"{integers}_float")
            self.add("DequantizeLinear", [integers, grid.scale, grid.zero], [floats], like)
        self._scope.read[integers, identity] = floats

    def _moved(self, mover: Any, grid: Grid, reader: Any) -> dict[str, str]:
        """The same node on floats. It gives the new name of each result."""
        if self.is_stored(grid.scale) and self.value(grid.scale).size > 1:
            raise NoFloatForm(f"{mover.op_type} moves integers that have a scale for each channel")
        data = MOVERS[mover.op_type] or range(len(mover.input))
        inputs = list(mover.input)
        for position, name in enumerate(inputs):
            if name and position in data:
                inputs[position] = self.read(name, grid, reader)
        is_constant_pad = mover.op_type == "Pad" and not any(inputs[2:3])
        if is_constant_pad and attribute(mover, "mode", b"constant") == b"constant":
            inputs[2:3] = [self._filler(grid)]
        results = {name: self.fresh(f"{name}_float") for name in mover.output}
        self.add(mover.op_type, inputs, list(results.values()), mover, attributes=mover.attribute)
        return results

    def _filler(self, grid: Grid) -> str:
        """What the code 0 stands for, with which a Pad fills by default."""
        scale = self.value(grid.scale)
        return self.number(-self._zero(grid).item() * scale.item(), scale.dtype)

    def _regridded(self, written: _Unrounded, grid: Grid, like: Any) -> str:
        """`(floats / scale + zero - other zero) * other scale`, if the two grids differ."""
        if self._identity(written.grid) == self._identity(grid):
            return written.floats
        codes = self.step("Div", [written.floats, written.grid.scale], like)
        if written.grid.zero:
            codes = self.step("Add", [codes, self._zero_as_float(written.grid, like)], like)
        if grid.zero:
            codes = self.step("Sub", [codes, self._zero_as_float(grid, like)], like)
        return self.step("Mul", [codes, grid.scale], like)

    def _zero_as_float(self, grid: Grid, like: Any) -> str:
        import onnx

        dtype = self.value(grid.scale).dtype if self.is_stored(grid.scale) else np.dtype("float32")
        result = self.step("Cast", [grid.zero], like)
        to = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        self._scope.nodes[-1].attribute.append(onnx.helper.make_attribute("to", to))
        return result

    def _zero(self, grid: Grid) -> Array:
        return self.value(grid.zero) if grid.zero else np.zeros((), np.uint8)

    def _identity(self, grid: Grid) -> Hashable:
        """Equal for two grids that hold the same numbers, whatever those are called."""
        if not self.is_stored(grid.scale) or (grid.zero and not self.is_stored(grid.zero)):
            return grid.scale, grid.zero
        scale, zero = self.value(grid.scale), self._zero(grid).astype(np.int32)
        layout = (grid.axis, grid.block) if scale.size > 1 else ()
        return scale.tobytes(), zero.tobytes(), layout

    def _within_range(self, floats: str, grid: Grid, like: Any) -> str:
        """With the activation function that the quantiser left to the ends of the range."""
        scale, zero = self.value(grid.scale), self._zero(grid)
        if scale.size > 1:
            raise NoFloatForm(f"{like.name or like.op_type} has a scale for each channel")
        step = float(scale.item())
        ends = limits_of(*width_of(zero.dtype.name))
        lowest, highest = ((end - int(zero.item())) * step for end in ends)
        path = self.fresh(f"{like.name or like.output[0]}/range")
        if path in self._clips and not self._is_clipped_next(like.output[0]):
            bounds = [self.number(bound, scale.dtype) for bound in self._clips[path]]
            floats = self.step("Clip", [floats, *bounds], like)
        elif lowest == 0 and self._may_have_lost_a_relu(floats):
            floats = self.step("Relu", [floats], like)
        self.ranges[path] = lowest, highest, step
        self._floors[floats] = max(self._floor(floats), 0.0 if lowest == 0 else -np.inf)
        if self._shows_ranges:
            floats = self.step("Identity", [floats], like)
            self._scope.nodes[-1].name = path
        return floats

    def _is_clipped_next(self, integers: str) -> bool:
        """The quantiser has kept the Clip, so a second one would only hide it from a search."""
        reader = self.sole_user(integers, "DequantizeLinear")
        return reader is not None and self.sole_user(reader.output[0], "Clip") is not None

    def _may_have_lost_a_relu(self, floats: str) -> bool:
        """onnxruntime's quantiser drops a ReLU, but none that follows an input of the graph."""
        is_computed = floats in self._floors
        return is_computed and self._floors[floats] < _ALMOST_ZERO

    def _floor_of(self, node: Any) -> float:
        """A number that the node's result cannot be under."""
        operator = node.op_type
        if operator in _FLOORS:
            return _FLOORS[operator]
        if operator in _KEEP_THE_FLOOR:
            return self._floor(node.input[0])
        if operator == "Pow" and self.is_stored(node.input[1]):
            return 0.0 if (self.value(node.input[1]) == 2).all() else -np.inf
        if operator in ("Add", "Mul", "Div"):
            first, second = map(self._floor, node.input)
            if operator == "Add":
                return first + second
            return 0.0 if min(first, second) >= _ALMOST_ZERO else -np.inf
        return -np.inf

    def _floor(self, name: str) -> float:
        if not self.is_stored(name):
            return self._floors.get(name, -np.inf)
        is_a_number = (
            name in self.constants or name in self._scope.stored or self._graph.size(name) == 1
        )
        if is_a_number and self.value(name).size == 1 and self.value(name).dtype.kind == "f":
            return float(self.value(name).item())
        return -np.inf


def attribute(node: Any, name: str, default: Any = None) -> Any:
    import onnx

    stated = (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(stated, default)
