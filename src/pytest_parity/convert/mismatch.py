"""The likeliest reason why two models' weights do not fit: another depth, width or tying."""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from ..core.modules import Weight, is_matrix, size_of
from ..core.names import numbers
from ..phrases import count
from ..weights.live import Live
from ..weights.models.weight_map import WeightMap

# Fusing, tying and a head more or less change a model's size by less than this.
SAME_SIZE = 0.05
_IN_A_LIST = re.compile(r"(.*?)(\d+)\.")


def mismatch(source: Live, target: Live) -> str | None:
    if size_of(_parameters(source)) == size_of(_parameters(target)):
        return None
    return _other_depth(source, target) or _other_width(source, target)


def untying(weight_map: WeightMap) -> str:
    """A clause, if a weight of the source is left over where the target ties two of its size."""
    unpaired = weight_map.unpaired_sources
    sizes = {weight.size for weight in unpaired if not weight.buffer}
    for weight in weight_map.target.weights.values():
        if weight.tied_to and weight.size in sizes:
            return f"; the target ties {weight.name} to {weight.tied_to}, so untie them there"
    for paired in weight_map.paired_sources:
        if not numbers(paired.name) and any(are_twins(weight, paired) for weight in unpaired):
            return "; if the target uses one layer in two places, untie them there"
    return ""


def are_twins(a: Weight, b: Weight) -> bool:
    """As the encoder's and the decoder's `embed_tokens.weight` are."""
    return a.shape == b.shape and a.name.split(".")[-2:] == b.name.split(".")[-2:]


def _parameters(model: Live) -> list[Weight]:
    return [weight for weight in model.weights.values() if not (weight.buffer or weight.tied_to)]


def _other_depth(source: Live, target: Live) -> str | None:
    of_source, of_target = _block_sizes(source), _block_sizes(target)
    if not of_source or not of_target or len(of_source) == len(of_target):
        return None
    source_block, target_block = (sizes.total() / len(sizes) for sizes in (of_source, of_target))
    if abs(source_block - target_block) > SAME_SIZE * source_block:
        return None
    # Blocks of a second kind may have a list or a name of their own on one side. Then the weights
    # that one list lacks are still in the model, or in another list.
    missing = of_source.total() - of_target.total()
    in_all = size_of(_parameters(source)) - size_of(_parameters(target))
    in_lists = _size_in_lists(source) - _size_in_lists(target)
    if not missing or any(surplus / missing < 0.5 for surplus in (in_all, in_lists)):
        return None
    return f"the source has {count(len(of_source), 'block')} against {len(of_target)} in the target"


def _size_in_lists(model: Live) -> int:
    return size_of(weight for weight in _parameters(model) if _IN_A_LIST.match(weight.name))


def _block_sizes(model: Live) -> Counter[str]:
    """Of the largest numbered list, by each block's number."""
    lists: dict[str, Counter[str]] = defaultdict(Counter)
    for weight in _parameters(model):
        numbered = _IN_A_LIST.match(weight.name)
        if numbered:
            lists[numbered[1]][numbered[2]] += weight.size
    return max(lists.values(), key=Counter.total, default=Counter())


def _other_width(source: Live, target: Live) -> str | None:
    of_source, of_target = _widths(source), _widths(target)
    if not of_source or not of_target:
        return None
    source_width, target_width = of_source.most_common(1)[0][0], of_target.most_common(1)[0][0]
    if source_width in of_target and target_width in of_source:
        return None
    # Fusing, or bare weights, may hide a width. Another width shows in the models' sizes too.
    source_size, target_size = size_of(_parameters(source)), size_of(_parameters(target))
    is_smaller = source_size < (1 - SAME_SIZE) * target_size
    is_larger = target_size < (1 - SAME_SIZE) * source_size
    if not (is_smaller if source_width < target_width else is_larger):
        return None
    return f"the source is {source_width} wide against {target_width} in the target"


def _widths(model: Live) -> Counter[int]:
    """How often each is a layer's input or output. An image's three channels are no width."""
    widths: Counter[int] = Counter()
    for unit in model.units:
        if is_matrix(unit.main.weight) and unit.kind != "other":
            widths.update(length for length in unit.main.shape[:2] if length > 3)
    return widths
