"""What a loader did with a checkpoint. It is kept on the model, so that a copy has it too."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterable, Iterator, Mapping

import numpy as np
import torch

from ..shipments import Loading

_ATTRIBUTE = "_parity_loading"
# By so many of its values, to bfloat16's digits, a weight is known to be still as it was left.
SAMPLE, CAST = 16, 2**-7


@contextmanager
def same_draws() -> Iterator[None]:
    """Weights that both checkpoints lack are then a gap, and no difference that we made."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def note_loading(model: Any, report: Mapping[str, Any]) -> list[str]:
    """From the library's own report. Returns the weights that were left at random."""
    mismatched = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    unloaded = sorted({*report["missing_keys"], *mismatched}.difference(computed_weights(model)))
    _record(model).update(
        unloaded=_samples(model, unloaded), unused=sorted(report["unexpected_keys"])
    )
    return unloaded


def computed_weights(model: Any) -> tuple[str, ...]:
    """The parameters that a library's code fills, so that a checkpoint need not hold them."""
    sinusoids = (
        f"{path}.{name}"
        for path, module in model.named_modules()
        if "Sinusoid" in type(module).__name__
        for name, _ in module.named_parameters(recurse=False)
    )
    return (*sinusoids, *(getattr(model, "_keys_to_ignore_on_save", None) or ()))


def note_guess(model: Any) -> None:
    _record(model)["is_guessed"] = True


def note_cut(model: Any, kept_blocks: int, depths: Mapping[str, int]) -> None:
    _record(model).update(kept_blocks=kept_blocks, depths=dict(depths), unused=[])


def loading_of(model: Any) -> Loading:
    """Of every module in it. A weight that has been given values since counts as loaded."""
    unloaded: list[str] = []
    unused: list[str] = []
    kept_blocks, depths, is_guessed = 0, {}, False
    for path, module in model.named_modules():
        record, prefix = vars(module).get(_ATTRIBUTE, {}), f"{path}." if path else ""
        then = record.get("unloaded", {})
        for name, now in _samples(module, then).items():
            if len(now) == len(then[name]) and np.allclose(now, then[name], CAST, equal_nan=True):
                unloaded.append(prefix + name)
        unused += [prefix + name for name in record.get("unused", ())]
        is_guessed |= "is_guessed" in record
        if "kept_blocks" in record:
            kept_blocks, depths = record["kept_blocks"], record["depths"]
    return Loading(tuple(unloaded), tuple(unused), kept_blocks, depths, is_guessed)


def size_of(build: Callable[[], Any]) -> int:
    """How large a model would be, without making room for it. 0 if it cannot be built so."""
    with suppress(Exception), torch.device("meta"):  # its real loader will say what is wrong
        model = build()
        return sum(each.numel() for each in (*model.parameters(), *model.buffers()))
    return 0


def _record(model: Any) -> dict[str, Any]:
    record: dict[str, Any] = vars(model).setdefault(_ATTRIBUTE, {})
    return record


def _samples(model: Any, names: Iterable[str]) -> dict[str, list[float]]:
    names = list(names)
    state = model.state_dict(keep_vars=True) if names else {}
    return {
        name: [] if state[name].is_meta else state[name].detach().flatten()[:SAMPLE].tolist()
        for name in names
        if name in state
    }
