"""The finding for a half-written port, which agrees until it runs out of layers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import dropwhile

from ...backends.recording import is_stock
from ...core.matches import Match
from ...core.modules import Inventory, ancestors, is_matrix
from ...core.trace import Activation, Trace
from ...diagnose.citing.lines import lines_that_skip
from ...localize.comparison import Comparison
from ...phrases import listed, short_path
from ...results import Finding, Line
from ...weights.layers.module_map import ModuleMap

# A half-written port may already end in the reference's last norm and projection.
MAX_HEAD = 3


@dataclass(frozen=True)
class Incomplete:
    finding: Finding
    has_head: bool  # it goes on to the reference's last layers, so it may be meant to be whole
    lacks_weights: bool  # otherwise its own code may apply them, as that of a tied head does

    def accounts_for(self, faults: list[Finding]) -> bool:
        """A port that simply ends has a wrong output too, but that is no second fault."""
        return not self.has_head and not any(fault.confirmed for fault in faults)


def stops_short(comparison: Comparison) -> Incomplete | None:
    last = _last_sound_result(comparison)
    if last is None or not last.origin.tap.module or _has_crashed(comparison):
        return None
    head = _weighted_layers_after(last.origin.tap.module, comparison)
    if len(head) > MAX_HEAD or None in map(comparison.modules.holder, head):
        return None  # it goes on with much more, or with layers that the reference does not have
    to_come = _layers_after(_latest_activation(last), comparison.trace)
    # With a head, one missing matrix is a layer that was left out, which the search places itself.
    least_missing = 2 if head else 1
    missing = _missing_matrices(to_come, comparison)
    if len(missing) < least_missing:
        return None

    ref, ref_head = comparison.modules.ref, _ported(head, comparison.modules)
    through = _finished_block(last, to_come)
    outermost = _outermost(to_come)
    named = [f"{path} ({ref.by_path[path].type})" for path in outermost if path not in ref_head]
    message = f"the port agrees through `{through}`; next in the reference: {listed(named, 3)}"
    details = _code_to_port(outermost[0], ref)
    lines = _where_it_is_skipped(missing[0], comparison)
    finding = Finding(
        outermost[0], through, "incomplete", message=message, details=details, lines=lines
    )
    modules = comparison.modules
    copies = (modules.copies_of(w.name for w in modules.held[path]) for path in missing)
    return Incomplete(
        finding, has_head=bool(head), lacks_weights=len(missing) > 1 or not all(copies)
    )


def _last_sound_result(comparison: Comparison) -> Match | None:
    """Before any fault: the result that agrees, and comes latest in the reference."""
    sound = []
    for match in comparison.errors:
        if comparison.kind(match) == "fault":
            break
        if comparison.kind(match) == "ok" and match.origin.tap.edge == "out":
            sound.append(match)
    return max(sound, key=lambda match: _latest_activation(match).index, default=None)


def _latest_activation(match: Match) -> Activation:
    """A fused projection has come as far as the last of its parts."""
    return max((link.activation for link in match.links), key=lambda activation: activation.index)


def _has_crashed(comparison: Comparison) -> bool:
    """A bare `raise NotImplementedError` is how an author marks the part that is unwritten."""
    raised = comparison.raised
    return raised is not None and raised.summary != NotImplementedError.__name__


def _weighted_layers_after(layer: str, comparison: Comparison) -> list[str]:
    """The candidate's that first run after this one, and are not inside it."""
    layers = comparison.modules.cand.by_path
    later = dropwhile(lambda path: path != layer, comparison.calls)
    return [path for path in later if layers[path].weights and layer not in ancestors(path)]


def _layers_after(activation: Activation, trace: Trace) -> list[str]:
    """The reference's that are called after an activation, in order."""
    calls = [call for calls in trace.calls.values() for call in calls]
    calls.sort(key=lambda call: call.time)
    return list(dict.fromkeys(call.layer for call in calls if call.time > activation.index))


def _missing_matrices(ref_layers: list[str], comparison: Comparison) -> list[str]:
    """Of these, the layers with a matrix whose weights no layer that the candidate ran has."""
    modules = comparison.modules
    present = _ported(comparison.calls, modules)
    return [
        path
        for path in ref_layers
        if path not in present and any(map(is_matrix, modules.held.get(path, ())))
    ]


def _ported(cand_layers: Iterable[str], modules: ModuleMap) -> set[str]:
    """The reference's modules whose weights these layers have. A fused one has those of many."""
    ported: set[str] = set()
    for layer in cand_layers:
        if modules.holder(layer) is not None:
            ported.update(modules.by_layer[layer].options[0].modules)
    return ported


def _finished_block(last: Match, to_come: list[str]) -> str:
    """The outermost numbered block, such as `layers.0`, that the reference has finished too."""
    finished = [
        block
        for block in _numbered_blocks(_latest_activation(last).tap.module)
        if not any(path.startswith(f"{block}.") for path in to_come)
    ]
    # The two sides' names may differ, so the candidate's block is the one as many levels out.
    layer = last.origin.tap.module
    blocks = _numbered_blocks(layer)[: len(finished)]
    return blocks[-1] if blocks else layer


def _numbered_blocks(path: str) -> list[str]:
    """The innermost first."""
    return [block for block in ancestors(path) if block[-1:].isdigit()]


def _outermost(paths: list[str]) -> list[str]:
    """Those that lie inside none of the others."""
    known = set(paths)
    return [path for path in paths if known.intersection(ancestors(path)) == {path}]


def _where_it_is_skipped(module: str, comparison: Comparison) -> tuple[Line, ...]:
    """The port may have the layer that comes next, and only never call it."""
    return lines_that_skip(module, comparison.modules, comparison.calls)


def _code_to_port(module: str, ref: Inventory) -> tuple[str, ...]:
    source = ref.by_path[module].source
    if not source or is_stock(source):
        return ()
    return (f"{module} runs {short_path(source)}",)
