"""What a loader did with a checkpoint. It is kept on the model, so that a copy has it too."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterable, Iterator, Mapping

import numpy as np
import torch

from ..shipments import Loading

_ATTRIBUTE = "_parity_loading"
# So many of a weight's values tell whether it is still as the loader left it.
SAMPLE = 16
# They may be off by this much, since the model may have been cast to bfloat16 meanwhile.
CAST = 2**-7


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
    names = []
    for path, module in model.named_modules():
        if "Sinusoid" in type(module).__name__:
            names += [f"{path}.{name}" for name, _ in module.named_parameters(recurse=False)]
    never_saved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return (*names, *never_saved)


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
        record = vars(module).get(_ATTRIBUTE, {})
        prefix = f"{path}." if path else ""
        unloaded += [prefix + name for name in _unchanged(module, record.get("unloaded", {}))]
        unused += [prefix + name for name in record.get("unused", ())]
        if "is_guessed" in record:
            is_guessed = True
        if "kept_blocks" in record:
            kept_blocks, depths = record["kept_blocks"], record["depths"]
    return Loading(tuple(unloaded), tuple(unused), kept_blocks, depths, is_guessed)


def _unchanged(module: Any, samples: dict[str, list[float]]) -> Iterator[str]:
    """The weights that still have the values that were sampled."""
    for name, now in _samples(module, samples).items():
        then = samples[name]
        if len(now) == len(then) and np.allclose(now, then, CAST, equal_nan=True):
            yield name


def size_of(build: Callable[[], Any]) -> int:
    """How large a model would be, without making room for it. 0 if it cannot be built so."""
    with suppress(Exception), torch.device("meta"):  # its real loader will say what is wrong
        model = build()
        return sum(weight.numel() for weight in (*model.parameters(), *model.buffers()))
    return 0


def _record(model: Any) -> dict[str, Any]:
    record: dict[str, Any] = vars(model).setdefault(_ATTRIBUTE, {})
    return record


def _samples(model: Any, names: Iterable[str]) -> dict[str, list[float]]:
    names = list(names)
    if not names:
        return {}
    weights = model.state_dict(keep_vars=True)
    return {name: _sample(weights[name]) for name in names if name in weights}


def _sample(weight: Any) -> list[float]:
    return [] if weight.is_meta else list(weight.detach().flatten()[:SAMPLE].tolist())
