"""For each of onnxruntime's operators on integers, the one on floats that it stands for."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Callable, Sequence

import numpy as np

from ...core.tensors import Array
from .codes import Codes, limits_of, width_of
from .rewriting import Grid, NoFloatForm, Rewriter, attribute

MICROSOFT = "com.microsoft"
# Adds the nodes that do one node's work. It gives any later nodes of the file that it has covered.
Rewrite = Callable[[Rewriter, Any], "Sequence[Any] | None"]


def _inputs(node: Any, count: int) -> list[str]:
    """With an empty name for each that is left out."""
    return [*node.input, *[""] * count][:count]


def _attributes(node: Any, *without: str) -> list[Any]:
    return [stated for stated in node.attribute if stated.name not in without]


def _read(rewriter: Rewriter, node: Any, first: int, axis: int = 1) -> str:
    """The operand whose integers, scale and zero point are the inputs from `first` on."""
    integers, scale, zero = _inputs(node, first + 3)[first:]
    return rewriter.read(integers, Grid(scale, zero, axis), node)


def _add_rounded(
    rewriter: Rewriter,
    node: Any,
    operator: str,
    inputs: Sequence[str],
    grid_at: int,
    attributes: Sequence[Any] = (),
) -> None:
    """A node whose result the file rounds with the scale and zero point from `grid_at` on."""
    scale, zero = _inputs(node, grid_at + 2)[grid_at:]
    grid = Grid(scale, zero)
    floats = rewriter.fresh(f"{node.output[0]}_float") if grid.scale else node.output[0]
    rewriter.add(operator, inputs, [floats], node, attributes=attributes)
    if grid.scale:
        rewriter.write(node.output[0], floats, grid, node)


def _stated_grid(node: Any) -> Grid:
    _, scale, zero = _inputs(node, 3)
    return Grid(scale, zero, attribute(node, "axis", 1), attribute(node, "block_size", 0))


def _quantise(rewriter: Rewriter, node: Any) -> None:
    floats, grid = rewriter.resolved(node.input[0]), _stated_grid(node)
    if not grid.zero and attribute(node, "output_dtype"):
        raise NoFloatForm(f"{node.name or node.op_type} rounds with no zero point")
    if rewriter.is_stored(floats):
        floats = _as_rounded(rewriter, floats, grid)
    rewriter.write(node.output[0], floats, grid, node)


def _as_rounded(rewriter: Rewriter, name: str, grid: Grid) -> str:
    """A stored float that the graph rounds as it runs. It stays, unless the grid does not fit."""
    values = rewriter.value(name)
    dtype = rewriter.value(grid.zero).dtype if grid.zero else np.dtype("uint8")
    blank = rewriter.codes(np.zeros(values.shape, dtype), grid)()
    with np.errstate(all="ignore"):
        nearest = np.rint(values / blank.scale) + blank.zero
    codes = replace(blank, codes=np.clip(nearest, *limits_of(*width_of(dtype.name))))
    if (np.abs(codes.floats() - values) <= codes.leeway() * 1.01).all():
        return name
    return rewriter.weight(name, lambda: codes)


def _dequantise(rewriter: Rewriter, node: Any) -> None:
    rewriter.alias(node.output[0], rewriter.read(node.input[0], _stated_grid(node), node))


def _quantise_dynamically(rewriter: Rewriter, node: Any) -> None:
    """The node stays for its scale and zero point, in case another value is read with them."""
    integers, scale, zero = node.output
    rewriter.write(integers, node.input[0], Grid(scale, zero), node)
    rewriter.add(node.op_type, node.input, [rewriter.fresh(integers), scale, zero], node)


def _on_codes_or_floats(rewriter: Rewriter, node: Any) -> None:
    """An operator whose result is the same for both, such as Shape."""
    grid = rewriter.own_grid(node.input[0])
    operand = rewriter.read(node.input[0], grid, node) if grid else node.input[0]
    rewriter.add(node.op_type, [operand], node.output, node, attributes=node.attribute)


def _integer_product(operator: str, rewriter: Rewriter, node: Any) -> list[Any]:
    """A Cast follows it, and then a Mul by the product of the two scales."""
    left, right, left_zero, right_zero = _inputs(node, 4)
    cast = rewriter.sole_user(node.output[0], "Cast")
    scaling = cast and rewriter.sole_user(cast.output[0], "Mul")
    factor = scaling and rewriter.maker(_other_input(scaling, cast.output[0]))
    if not factor or factor.op_type != "Mul":
        raise NoFloatForm(f"{node.name or node.op_type} is not followed by its two scales")
    left_scale, right_scale = factor.input
    own = rewriter.own_grid(left)
    if own and own.scale == right_scale:
        left_scale, right_scale = right_scale, left_scale
    inputs = [
        rewriter.read(left, Grid(left_scale, left_zero), node),
        rewriter.read(
            right, Grid(right_scale, right_zero, -1 if operator == "MatMul" else 0), node
        ),
    ]
    covered = [cast, scaling]
    bias = _bias_after(rewriter, scaling, rewriter.value(right)) if operator == "Conv" else None
    if bias:
        covered.append(bias[0])
        inputs.append(bias[1])
    rewriter.add(operator, inputs, covered[-1].output, node, attributes=node.attribute)
    return covered


def _other_input(node: Any, name: str) -> str:
    return next((other for other in node.input if other != name), "")


def _bias_after(rewriter: Rewriter, scaling: Any, kernel: Array) -> tuple[Any, str] | None:
    """The Add that gives each channel of a convolution its bias, and that bias."""
    add = rewriter.sole_user(scaling.output[0], "Add")
    reshape = add and rewriter.maker(_other_input(add, scaling.output[0]))
    if not reshape or reshape.op_type != "Reshape" or not rewriter.is_stored(reshape.input[1]):
        return None
    along_channels = [1, -1, *[1] * (kernel.ndim - 2)]
    if rewriter.value(reshape.input[1]).tolist() != along_channels:
        return None
    return add, reshape.input[0]


def _bias(rewriter: Rewriter, name: str, input_scale: str, weight_scale: str) -> str:
    """It is added to the product of integers, so it has both their scales."""
    if not name:
        return ""
    scale = rewriter.value(input_scale).reshape(()) * rewriter.value(weight_scale)
    codes = partial(Codes.on_grid, rewriter.value(name), np.asarray(scale), np.zeros(()), -1)
    return rewriter.weight(name, codes)


def _convolution(rewriter: Rewriter, node: Any) -> None:
    _require_channels_first(node)
    bias = _bias(rewriter, _inputs(node, 9)[8], node.input[1], node.input[4])
    inputs = [_read(rewriter, node, 0), _read(rewriter, node, 3, axis=0), bias]
    _add_rounded(rewriter, node, "Conv", inputs, 6, _attributes(node, "channels_last"))


def _require_channels_first(node: Any) -> None:
    if attribute(node, "channels_last"):
        raise NoFloatForm(f"{node.name or node.op_type} has its channels last")


def _gemm(rewriter: Rewriter, node: Any) -> None:
    import onnx

    axis = 0 if attribute(node, "transB") else 1
    bias = _bias(rewriter, _inputs(node, 7)[6], node.input[1], node.input[4])
    inputs = [_read(rewriter, node, 0), _read(rewriter, node, 3, axis), bias]
    # Its bias is added before `alpha` is applied.
    beta = onnx.helper.make_attribute("beta", attribute(node, "alpha", 1.0))
    _add_rounded(rewriter, node, "Gemm", inputs, 7, [*node.attribute, beta])


def _binary(operator: str, rewriter: Rewriter, node: Any) -> None:
    inputs = [_read(rewriter, node, 0), _read(rewriter, node, 3, axis=-1)]
    _add_rounded(rewriter, node, operator, inputs, 6)


def _unary(operator: str, rewriter: Rewriter, node: Any) -> None:
    _require_channels_first(node)
    attributes = _attributes(node, "channels_last", "opset")
    _add_rounded(rewriter, node, operator, [_read(rewriter, node, 0)], 3, attributes)


def _concat(rewriter: Rewriter, node: Any) -> None:
    inputs = [_read(rewriter, node, first) for first in range(2, len(node.input), 3)]
    _add_rounded(rewriter, node, "Concat", inputs, 0, node.attribute)


def _where(rewriter: Rewriter, node: Any) -> None:
    inputs = [node.input[0], _read(rewriter, node, 1), _read(rewriter, node, 4)]
    _add_rounded(rewriter, node, "Where", inputs, 7)


def _add_product(rewriter: Rewriter, node: Any, left: str, right: str, bias: str) -> None:
    product = rewriter.fresh(f"{node.output[0]}_product") if bias else node.output[0]
    rewriter.add("MatMul", [left, right], [product], node)
    if bias:
        rewriter.alias(node.output[0], rewriter.step("Add", [product, bias], node))


def _dynamic_product(rewriter: Rewriter, node: Any) -> None:
    weight = _read(rewriter, node, 1, axis=-1)
    _add_product(rewriter, node, node.input[0], weight, _inputs(node, 5)[4])


def _product_to_float(rewriter: Rewriter, node: Any) -> None:
    left, right, left_scale, right_scale, left_zero, right_zero, bias = _inputs(node, 7)
    left = rewriter.read(left, Grid(left_scale, left_zero), node)
    right = rewriter.read(right, Grid(right_scale, right_zero, -1), node)
    _add_product(rewriter, node, left, right, bias)


def _packed_product(rewriter: Rewriter, node: Any) -> None:
    left, packed, scale, zero, groups, bias = _inputs(node, 6)
    if groups:
        raise NoFloatForm(f"{node.name or node.op_type} has its channels in groups of its own")
    rows = rewriter.value(packed).reshape(attribute(node, "N"), -1)
    zeros = rewriter.value(zero) if zero else None
    layout = attribute(node, "bits", 4), attribute(node, "block_size"), attribute(node, "K")
    codes = partial(Codes.in_blocks, rows, rewriter.value(scale), zeros, *layout)
    weight = rewriter.weight(packed, lambda: codes().rearranged(np.transpose))
    _add_product(rewriter, node, left, weight, bias)


def _packed_table(rewriter: Rewriter, node: Any) -> None:
    import onnx

    table, ids, scale, zero = _inputs(node, 4)
    stored, block = rewriter.value(table), attribute(node, "block_size", 128)
    codes = rewriter.codes(stored, Grid(scale, zero, attribute(node, "quantize_axis", 1), block))
    if stored.dtype == np.uint8:  # which is packed as the weight of a product is
        bits, zeros = attribute(node, "bits", 4), rewriter.value(zero) if zero else None
        width = stored.shape[-1] * 8 // bits
        codes = partial(Codes.in_blocks, stored, rewriter.value(scale), zeros, bits, block, width)
    axis = onnx.helper.make_attribute("axis", attribute(node, "gather_axis", 0))
    inputs = [rewriter.weight(table, codes), ids]
    rewriter.add("Gather", inputs, node.output, node, attributes=[axis])


def _attention(rewriter: Rewriter, node: Any) -> None:
    hidden, weight, bias, scale, weight_scale, mask, zero, weight_zero, past = _inputs(node, 9)
    hidden = rewriter.read(hidden, Grid(scale, zero), node)
    weight = rewriter.read(weight, Grid(weight_scale, weight_zero, -1), node)
    inputs = [hidden, weight, bias, mask, past]
    rewriter.add(
        "Attention", inputs, node.output, node, attributes=node.attribute, domain=MICROSOFT
    )


def _embeddings(rewriter: Rewriter, node: Any) -> None:
    """Three tables, a gain and a bias. Their scales come after the mask, and then their zeros."""
    given = _inputs(node, 18)
    weights = [
        rewriter.read(name, Grid(scale, zero), node) if name else ""
        for name, scale, zero in zip(given[2:7], given[8:13], given[13:18])
    ]
    inputs, operator = [*given[:2], *weights, given[7]], "EmbedLayerNormalization"
    rewriter.add(operator, inputs, node.output, node, attributes=node.attribute, domain=MICROSOFT)


def _lstm(rewriter: Rewriter, node: Any) -> None:
    given = _inputs(node, 12)
    for position, first in ((1, 8), (2, 10)):
        stored = (rewriter.value(name) for name in (given[position], *given[first : first + 2]))
        given[position] = rewriter.weight(given[position], partial(_gates, *stored))
    rewriter.add("LSTM", given[:8], node.output, node, attributes=node.attribute)


def _gates(stored: Array, scale: Array, zero: Array) -> Codes:
    """They are stored transposed, with a scale for each direction, or for each of its units."""
    scale, zero = (part.reshape(len(stored), -1, 1) for part in (scale, zero))
    return Codes(stored.swapaxes(1, 2), scale, zero, *width_of(stored.dtype.name))


REWRITES: dict[str, Rewrite] = {
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _dequantise,
    "DynamicQuantizeLinear": _quantise_dynamically,
    "MatMulInteger": partial(_integer_product, "MatMul"),
    "ConvInteger": partial(_integer_product, "Conv"),
    "QLinearConv": _convolution,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    "DynamicQuantizeMatMul": _dynamic_product,
    "MatMulIntegerToFloat": _product_to_float,
    "MatMulNBits": _packed_product,
    "GatherBlockQuantized": _packed_table,
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embeddings,
    "DynamicQuantizeLSTM": _lstm,
    **{f"QLinear{name}": partial(_binary, name) for name in ("MatMul", "Add", "Mul")},
    **{
        f"QLinear{name}": partial(_unary, name)
        for name in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
    },
    **dict.fromkeys(("Shape", "Size", "ArgMax"), _on_codes_or_floats),
}
