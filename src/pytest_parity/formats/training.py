"""The names under which a training run keeps its own state, which is noted and not compared."""

from __future__ import annotations

import re
from collections.abc import Iterable

# The keys that lead to a value in a tree of nested objects.
KeyPath = tuple[str, ...]

_STATE = re.compile(
    r"(\w*_)?(opt|optim|optimi[sz]ers?|schedulers?|scaler|amp|rng|random_states?|sampler|callbacks"
    r"|loops|history|metrics|meters|loss|losses|extra_state|criterion|cfg|config|args|hparams"
    r"|hyper_parameters|trainer)(_\w*|\d*)",
    re.IGNORECASE,
)
# A loss may be learned. A gradient scaler saves no arrays, so one that does scales features.
_MAY_BE_LEARNED = re.compile(r"criterion\w*|loss_(fn|func\w*|module)|(\w*_)?scaler", re.IGNORECASE)
_OPTIMIZER = re.compile(r"optim|opt_state", re.IGNORECASE)
_WEIGHT = re.compile(r"(.*\.)?(weight|bias|kernel|embedding)")
_PROGRESS = re.compile(
    r"best|epochs?|steps?|iters?|iterations?|itr|updates?|seen|consumed|acc|accs|accuracy|scores?"
    r"|metric|lr|learning|time|timestamp|elapsed|training|version|seed|fitness|prec|auc"
    r"|miou|iou|wer|cer|psnr|bleu|ppl"
)
# Alone, these may name a statistic of the model's.
_QUALIFIER = re.compile(
    r"last|global|current|cur|start|num|n|total|min|max|top|avg|train|val|valid|eval|test|samples"
    r"|tokens|skipped|rate|f|map|pytorch|lightning|checkpoint"
)
_FILE = re.compile(
    r"(optimizer|optim|scheduler|lr_scheduler|sampler|rng_state|random_states|dl_state_dict"
    r"|training_args)([_-]\d+)*(\.\w+)?|scaler\.(pt|bin)|.*optim_states\.pt"
)
_FOLDER = re.compile(r"optimizer(_\d+)?")


def is_training_key(name: str) -> bool:
    return bool(_STATE.fullmatch(name)) and not name.lower().startswith(("model", "ema"))


def is_progress(name: str) -> bool:
    """A counter or a score, such as `global_step` or `best_acc1`."""
    words = re.findall(r"[a-z]+", name.lower())
    telling = [word for word in words if not _QUALIFIER.fullmatch(word)]
    return "." not in name and bool(telling) and all(map(_PROGRESS.fullmatch, telling))


def has_weights(places: Iterable[KeyPath]) -> bool:
    """An optimizer may file its moments under the weights' names, so those do not count."""
    return any(
        _WEIGHT.fullmatch(place[-1]) and not any(map(_OPTIMIZER.search, place)) for place in places
    )


def is_training_state(name: str, places: list[KeyPath]) -> bool:
    """Whether the tensors under `name`, at these places that start with it, are the run's own."""
    if not is_training_key(name) and not is_progress(name):
        return False
    is_gradient_scaler = re.search("amp|grad|loss_scaler", name)
    if _MAY_BE_LEARNED.fullmatch(name) and not is_gradient_scaler:
        return False
    return not has_weights(places)


def is_training_file(path: str) -> bool:
    *folders, name = path.split("/")
    return bool(_FILE.fullmatch(name)) or any(map(_FOLDER.fullmatch, folders))
