"""What a backend declares and offers. docs/backends.md shows how to write one."""

from __future__ import annotations

import enum
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import (
    Any,
    Callable,
    ContextManager,
    Dict,
    Generator,
    List,
    Mapping,
    Protocol,
    Tuple,
)

from ..core.modules import Layer
from ..core.taps import Hook, Tap
from ..core.tensors import Array, Tensor
from ..errors import UsageError
from .introspection import commonest
from .programs import OpRecorder
from .shipments import Code, Loading


class Capability(enum.Flag):
    """What can be done with a model. A check does without whatever is not declared."""

    NONE = 0
    RERUN = enum.auto()  # it computes from its inputs, so a change to them shows
    OBSERVE = enum.auto()  # it shows the tensors that enter and leave its modules
    PATCH = enum.auto()  # and goes on with others in their place
    WEIGHTS = enum.auto()  # its weights can be read and written
    FLOAT64 = enum.auto()  # it computes in float64 when asked to
    BACKWARD = enum.auto()  # it can be differentiated
    RECORD_OPS = enum.auto()  # it can list the operations that made a tensor, with their lines
    CONFIG = enum.auto()  # it may have a config, from which it can be built again


@dataclass(frozen=True)
class Scheme:
    """The `NAME:` at the start of a spec."""

    loader: str  # "module:function", called as `function(target, options, warnings)`
    is_path: bool = True  # its target is a file or a folder
    on_hub: bool = False  # or else a name on the Hugging Face hub
    # For a path with no scheme: the endings of its files, and the files in its folders.
    suffixes: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    # "module:function", for a folder that a file's name alone does not give away. It is called with
    # a `Folder`, imports no framework, and gives the target to load, or None if it is another's.
    claim: str | None = None
    # The options with which such a path runs no code and is not unpickled. None if there are none.
    safely: Mapping[str, Any] | None = field(default_factory=dict)
    isolated: bool = False  # its runtime may abort, so it always runs in a worker


@dataclass(frozen=True)
class Backend:
    """A framework. This is read in every run, so it names the modules that import the framework."""

    name: str
    libraries: tuple[str, ...]  # its values exist only once one is imported; the first is required
    adapter: str  # the module with its functions: see `Adapter`
    can: Capability = Capability.NONE
    schemes: Mapping[str, Scheme] = field(default_factory=dict)
    layout: str | None = None  # a module with `units(layer, before)`: see `layout.py`
    # A module whose source, one function `read_own(path, unpickle)`, goes into a converter.
    reader: str | None = None
    aliases: tuple[str, ...] = ()
    stock: str | None = None  # a pattern for the files of its own layers, where no fault lies
    plumbing: tuple[str, ...] = ()  # its functions that a traceback may leave out
    bookkeeping: tuple[
        str, ...
    ] = ()  # buffers of one number in its files that nothing computes with
    defaults: str = ""  # in words: the shortcuts of its runtime, which checks go without
    # Where it is not installed, numpy stands in: the dtypes that it would have cut theirs to.
    narrows: tuple[Mapping[str, str], ...] = ({"float32": "bfloat16"},)
    # For its plain values, such as dtypes, on their way to a worker or into a recording.
    pack: Callable[[Any], list[str] | None] = lambda value: None
    unpack: Callable[..., Any] | None = None


class Offloaded(UsageError):
    """A weight has no values between runs."""


# Runs a model, and returns native outputs, each with the cotangent to send back through it.
Seeded = Callable[[], List[Tuple[Any, Tensor]]]
# The loss, and the gradient of each parameter that it reaches, in backward order.
Gradients = Tuple[Tensor, Dict[str, Tensor]]
# The dtype that each weight is stored in, and each activation's lowest value, highest and step.
Rounding = Tuple[Dict[str, str], Dict[str, Tuple[float, float, float]]]
# The functions without which a capability cannot be declared.
REQUIRED = {
    Capability.OBSERVE: ("layers", "intercept"),
    Capability.PATCH: ("layers", "intercept"),
    Capability.WEIGHTS: ("layers", "read", "write"),
    Capability.FLOAT64: ("running",),
    Capability.BACKWARD: ("gradients", "gradient_masks"),
    Capability.RECORD_OPS: ("recorder",),
    Capability.CONFIG: ("config", "reconfigured"),
}


class Angles(Protocol):
    largest: float  # of the 16-bit angles that were too large for their dtype, or 0


class Sharding(Protocol):
    members: list[int]  # the ranks

    def views(self, function: Any) -> Generator[tuple[Any, list[Any]], None, None]:
        """The function and the models as each rank sees them, for as long as they differ."""


class Adapter:
    """The functions of a backend's adapter module, with a default for each that it leaves out."""

    def __init__(self, backend: Backend, module: Any) -> None:
        self.backend, self.name = backend, backend.name
        given = {name: getattr(module, name, None) for name in vars(Adapter) if name[0] != "_"}
        vars(self).update({name: each for name, each in given.items() if callable(each)})
        for capability, names in REQUIRED.items():
            missing = [name for name in names if name not in vars(self)]
            if capability in backend.can and missing:
                raise UsageError(
                    f"the backend {self.name!r} declares {capability.name}, but {backend.adapter} "
                    f"has no {missing[0]}(); write it, or leave that capability out"
                )

    def is_model(self, value: Any) -> bool:
        return False

    def runnable(self, value: Any) -> Any:
        """The model for something that is none itself, as an exported program. Or else None."""

    def is_tensor(self, value: Any) -> bool:
        """A framework that computes on numpy's arrays has none of its own."""
        return False

    def export(self, value: Any) -> Tensor:
        """A tensor's values on the host, sharing memory where that is possible."""
        return Tensor.of(value)

    def adopt(self, tensor: Tensor, model: Any = None) -> Any:
        """A fresh native tensor, on the device of `model`, which may also be a tensor."""
        return tensor.values().copy()

    def borrow(self, tensor: Tensor) -> Any:
        """The same for a tensor that nothing else holds, which need not be copied."""
        return self.adopt(tensor)

    def copy(self, value: Any) -> Any:
        """A native tensor that later writes to `value` do not reach."""
        return self.adopt(self.export(value).copy(), value)

    def assign(self, value: Any, tensor: Tensor) -> None:
        """Write to a native tensor in place. Raises `TypeError` if its kind never changes."""
        value[...] = self.adopt(tensor, value)

    def transposed(self, value: Any, axes: tuple[int, ...]) -> Any:
        return value.transpose(axes)

    def convention(self, model: Any) -> Any:
        """A `Convention` that knows how its library calls it. By default, its signature tells."""

    def saved_names(self, model: Any) -> dict[str, str]:
        """Each name in the model's checkpoint, with the first name of that weight."""
        weights = (weight for layer in self.layers(model) for weight in layer.weights)
        return {weight.name: weight.first_name for weight in weights if weight.persistent}

    def running(self, upcast_from: str | None) -> ContextManager[None]:
        """Inference. With `upcast_from`, in float64, for code that otherwise has that precision."""
        return nullcontext()

    def evaluate(self, output: Any) -> None:
        """A lazy framework computes what is in `output`, so that it raises within the run."""

    def keeping_rng(self) -> ContextManager[None]:
        return nullcontext()

    def seeded(self, seed: int) -> ContextManager[None]:
        """Draw from this seed. It is entered inside `keeping_rng`."""
        return nullcontext()

    def reseed(self, model: Any, seed: int) -> None:
        """Seed the generators that a model holds. It is called inside `keeping_state`."""

    def holding(self, models: dict[str, Any]) -> Any:
        """One model with these as its submodules, which stay as they are. None if it has none."""

    def keeping_state(self, model: Any) -> ContextManager[None]:
        """Afterwards, put back what running the model may change."""
        return nullcontext()

    def resetting(self, model: Any) -> ContextManager[None]:
        """The same but for its random state, so that two runs of a random model differ."""
        return self.keeping_state(model)

    def layers(self, model: Any) -> list[Layer]:
        """Every module once, parents first. The model itself has the path ""."""
        return [Layer("", type(model).__name__, "other")]

    def precision(self, model: Any) -> str | None:
        """The dtype of most of the model's floating-point parameters."""
        weights = (weight for layer in self.layers(model) for weight in layer.weights)
        return commonest((w.dtype, w.size) for w in weights if "float" in w.dtype and not w.buffer)

    def uses_tf32(self, model: Any) -> bool:
        """Whether it may take float32 products in fewer digits."""
        return False

    def read(self, model: Any, name: str) -> Tensor:
        """A weight's values, which may share its memory."""
        raise Offloaded(f"the backend {self.name!r} cannot read weights; compare its files instead")

    def write(self, model: Any, name: str, tensor: Tensor) -> None:
        raise UsageError(f"the backend {self.name!r} cannot write weights")

    def substituting(self, model: Any) -> ContextManager[Callable[..., bool]]:
        """Gives `substitute(name, values)`, which has a weight use `values()` until the end.

        That leaves the weight's own memory unread. If it returns false, the weight is written.
        """
        return nullcontext(lambda name, values: False)

    def noting_weights(self, model: Any) -> ContextManager[set[str]]:
        """Gathers the weights that are computed with. By default, a layer's call alone shows it."""
        return nullcontext(set())

    def loose_tensors(self, model: Any) -> dict[str, Tensor]:
        """Those that its layers hold as plain attributes, and not as weights, by dotted name."""
        return {}

    def loading(self, model: Any) -> Loading:
        """What its loader did with the checkpoint."""
        return Loading()

    def code(self, model: Any) -> Code:
        """By default it is not known, so that only a run vouches for any part of the model."""
        return Code()

    def spill(self, model: Any) -> None:
        """Move its weights from memory to a temporary file."""

    def intercept(self, model: Any, hook: Hook) -> ContextManager[None]:
        """Call `hook` at the entry to and exit from every module. `Watcher` makes the events."""
        return nullcontext()

    def gradient_masks(self, model: Any, run: Seeded) -> dict[Tap, Tensor] | None:
        """Which elements of inner tensors the outputs depend on, for those with padded rows.

        None if the model cannot be differentiated.
        """
        return None

    def gradients(
        self, model: Any, loss: Callable[..., Any], args: Any, kwargs: Any, upcast_from: str | None
    ) -> Gradients:
        """Differentiate `loss(model, *args, **kwargs)`."""
        raise UsageError(
            f"{self.name} cannot differentiate a model; compare the gradients of the one that it "
            "was made from"
        )

    def watch(self, value: Any) -> Any:
        """A tensor that a worker returned, in a form through which `pull_back` can reach it."""
        return value

    def pull_back(self, seeds: list[tuple[Any, Tensor]], sources: list[Any]) -> list[Tensor | None]:
        """A cotangent for each source. By default, only for those that are outputs as they are."""
        by_identity = {id(output): cotangent for output, cotangent in seeds}
        return [by_identity.get(id(source)) for source in sources]

    def recorder(self, model: Any, upcast_from: str | None, cuts: set[Tap]) -> OpRecorder:
        """A `BaseOpRecorder`, whose programs begin at the tensors that are seen at `cuts`."""
        raise NotImplementedError

    def config(self, model: Any) -> dict[str, Any]:
        """The plain settings that the model was built from, by name."""
        return {}

    def reconfigured(self, model: Any, name: str, value: Any) -> Any:
        """A new model on the same weights, with one setting changed. None if they do not fit."""

    def quantise(self, model: Any, name: str, rows: Tensor) -> Tensor:
        """These rows as a weight's own quantiser would round them. By default, to 8 bits."""
        step = float(abs(self.read(model, name).values()).max()) / 127 or 1.0
        return Tensor.of((rows.values() / step).round() * step)

    def widened(self, model: Any) -> ContextManager[None]:
        """Hold its 16-bit weights in float32, and tied ones apart, so each can take any value."""
        return nullcontext()

    def unrounded(
        self, model: Any, clips: dict[str, list[float]], shows_ranges: bool
    ) -> ContextManager[None]:
        """Have a model that rounds its activations compute in floats, on its dequantised weights.

        `clips` has the bounds that a value keeps, by the name of its range. With `shows_ranges`,
        each range is a layer of that name. Raises `UsageError`, with the reason, if it cannot.
        """
        raise UsageError(f"its backend, {self.name}, has no way to do that")

    def rounding(self, model: Any) -> Rounding:
        """What `unrounded` has taken out. It is called inside that."""
        raise NotImplementedError

    def leeway(self, model: Any, name: str) -> Tensor:
        """Inside `unrounded`: how far its rounding may have moved each value of a weight."""
        raise NotImplementedError

    def deployed(self, model: Any) -> ContextManager[None]:
        """Run with the backend's `defaults`."""
        return nullcontext()

    def watching_angles(self, rounded_to: str | None) -> ContextManager[Angles | None]:
        """Notes the angles of sines that 16 bits cannot hold, or rounds those that they can."""
        return nullcontext()

    def sharding(self, models: list[Any]) -> Sharding | None:
        """Of those `Model`s, if some are sharded over several ranks."""
        return None


class Model(Protocol):
    """A model wherever it lives. Checks ask what it `can`, and never which kind it is.

    A backend does not write one: `LocalModel` makes it of an `Adapter`.
    """

    @property
    def backend(self) -> Backend: ...

    @property
    def can(self) -> Capability: ...

    @property
    def native(self) -> Any:
        """What the user's code is given: the model itself, or its proxy."""

    def adopt(self, tensor: Tensor) -> Any:
        """An input for the model."""

    def precision(self) -> str | None: ...

    def uses_tf32(self) -> bool:
        """As far as is known before it runs."""

    def is_quantised(self) -> bool: ...

    def layers(self) -> list[Layer]: ...

    def read(self, name: str) -> Tensor: ...

    def write(self, name: str, tensor: Tensor) -> None: ...

    def memory(self) -> Array | None:
        """Its first weight, if that lies in this process's memory."""

    def intercept(self, hook: Hook, reading: set[str] | None = None) -> ContextManager[None]:
        """At a module that the hook is not `reading`, tensors may lack their values."""

    def gradient_masks(self, run: Seeded) -> dict[Tap, Tensor] | None: ...

    def gradients(self, loss: Any, args: Any, kwargs: Any, upcast_from: str | None) -> Gradients:
        """`loss` is a callable of the interpreter in which the model lives."""

    def recorder(self, upcast_from: str | None, cuts: set[Tap]) -> OpRecorder: ...

    def watching_angles(self, rounded_to: str | None = None) -> ContextManager[Angles | None]: ...

    def config(self) -> dict[str, Any]: ...

    def reconfigured(self, name: str, value: Any) -> Any: ...

    def quantise(self, name: str, rows: Tensor) -> Tensor: ...

    def widened(self) -> ContextManager[None]: ...

    def unrounded(
        self, clips: dict[str, list[float]], shows_ranges: bool
    ) -> ContextManager[None]: ...

    def rounding(self) -> Rounding: ...

    def leeway(self, name: str) -> Tensor: ...

    def deployed(self) -> ContextManager[None]: ...

    def keeping_state(self) -> ContextManager[None]: ...

    def resetting(self) -> ContextManager[None]: ...

    def seeded(self, seed: int) -> ContextManager[None]:
        """Everything in its interpreter draws from this seed."""

    def fingerprints(self, dtype: str) -> dict[str, int]:
        """Of every floating-point weight that is not offloaded, as it would be in `dtype`."""

    def perturbed(self, names: list[str], seed: int) -> ContextManager[None]:
        """Hold these weights one unit in the last place away from their values."""

    def rounded(self, names: list[str], dtype: str) -> ContextManager[None]:
        """Hold these weights at the values that they would have in `dtype`."""
