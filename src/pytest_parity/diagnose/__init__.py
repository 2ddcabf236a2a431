"""Hypotheses about why a tensor is wrong, one family to a file, and the order of trying them.

`engine.py` tries them, and `fault.py` has what each is given and what it answers. `diff.py` finds
where the two sides' operations part, and `citing/` chooses the source lines to cite there.
"""

from __future__ import annotations

from . import (
    activation,
    affine,
    argument_edits,
    edits,
    epsilon,
    grafts,
    heads,
    indices,
    inventory,
    layout,
    masks,
    modes,
    norms,
    operations,
    overflow,
    pooling,
    precision,
    rebuilt,
    rope,
    routing,
    scale,
    shift,
    signatures,
    signs,
    skipped,
    unloaded,
    weights,
)
from .fault import Hypothesis

# The narrowest first: a wrong bias is also an offset, and a wrong rotation also a wrong table.
HYPOTHESES: tuple[Hypothesis, ...] = (
    weights.reordered_channels,
    overflow.overflow,
    modes.non_finite,
    modes.training_mode,
    modes.dropped_out,
    precision.narrowing_cast,
    epsilon.other_epsilon,
    rope.other_rope,
    inventory.other_size,
    inventory.out_of_turn,
    weights.other_weights,
    unloaded.nearby_weights,
    activation.other_activation,
    indices.other_indices,
    argument_edits.other_arguments,
    affine.constant,
    shift.shifted,
    layout.other_order,
    precision.coarser_grid,
    scale.attention_scale,
    masks.other_mask,
    routing.inner_order,
    routing.exchanged_inputs,
    shift.uneven_padding,
    pooling.other_pooling,
    skipped.skipped_layer,
    scale.one_plus_gain,
    affine.by_channel,
    affine.normalised_again,
    operations.one_sided_function,
    operations.missing_term,
    norms.other_norm,
    operations.extra_call,
    heads.other_count,
    routing.other_time_axis,
    routing.missing_transpose,
    rope.other_channels,
    rebuilt.other_attention,
    scale.inner_factor,
    scale.term_factor,
    operations.extra_steps,
    edits.on_operations,
    grafts.other_table,
    edits.small_edit,
    grafts.left_out,
    weights.unmatched_weights,
    signs.own_table,
    signatures.only_padded_rows,
    signatures.from_one_index,
)
# These change the candidate's calls, and need no tensor of the reference's in the same layout.
OF_THE_CODE: tuple[Hypothesis, ...] = (
    epsilon.other_epsilon,
    activation.other_activation,
    argument_edits.other_arguments,
    scale.attention_scale,
    scale.one_plus_gain,
    operations.extra_call,
    edits.small_edit,
    scale.inner_factor,
)
# Where one of these fits, the right value is no guide, so no other trial can be judged.
OVERRIDING: tuple[Hypothesis, ...] = (
    overflow.overflow,
    modes.non_finite,
    inventory.out_of_turn,
)
