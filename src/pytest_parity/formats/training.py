"""The names under which a training run keeps its own state, which is noted and not compared."""

from __future__ import annotations

import re
from collections.abc import Iterable

# The keys that lead to a value in a tree of nested objects.
KeyPath = tuple[str, ...]

# Such as `optimizer`, `lr_scheduler` or `rng_state`: a word of these, with any prefix or suffix.
_STATE = re.compile(
    r"(\w*_)?(opt|optim|optimi[sz]ers?|schedulers?|scaler|amp|rng|random_states?|sampler|callbacks"
    r"|loops|history|metrics|meters|loss|losses|extra_state|criterion|cfg|config|args|hparams"
    r"|hyper_parameters|trainer)(_\w*|\d*)",
    re.IGNORECASE,
)
# These look like training state, but may hold a part of the model. A loss can have learned weights.
# A `scaler` with arrays scales the features, since a gradient scaler saves none.
_MAY_BE_LEARNED = re.compile(r"criterion\w*|loss_(fn|func\w*|module)|(\w*_)?scaler", re.IGNORECASE)
_OPTIMIZER = re.compile(r"optim|opt_state", re.IGNORECASE)
_WEIGHT = re.compile(r"(.*\.)?(weight|bias|kernel|embedding)")
# The words that make a name a counter or a score.
_PROGRESS = re.compile(
    r"best|epochs?|steps?|iters?|iterations?|itr|updates?|seen|consumed|acc|accs|accuracy|scores?"
    r"|metric|lr|learning|time|timestamp|elapsed|training|version|seed|fitness|prec|auc"
    r"|miou|iou|wer|cer|psnr|bleu|ppl"
)
# Words that may stand beside those, as in `global_step`. They are not enough without one: `min` or
# `max` alone may be a statistic that the model uses.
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
    main_words = [word for word in words if not _QUALIFIER.fullmatch(word)]
    if "." in name or not main_words:
        return False
    return all(_PROGRESS.fullmatch(word) for word in main_words)


def has_weights(places: Iterable[KeyPath]) -> bool:
    """Whether any of these paths ends in a weight's name, such as `bias`."""
    return any(_WEIGHT.fullmatch(place[-1]) and not _is_in_an_optimizer(place) for place in places)


def _is_in_an_optimizer(place: KeyPath) -> bool:
    """An optimizer may file its moments under the weights' names, though they are no weights."""
    return any(_OPTIMIZER.search(key) for key in place)


def is_training_state(name: str, places: list[KeyPath]) -> bool:
    """Whether all under the key `name` is training state. `places` are its tensors' paths."""
    if not is_training_key(name) and not is_progress(name):
        return False
    is_gradient_scaler = re.search("amp|grad|loss_scaler", name)
    if _MAY_BE_LEARNED.fullmatch(name) and not is_gradient_scaler:
        return False
    return not has_weights(places)


def is_training_file(path: str) -> bool:
    *folders, name = path.split("/")
    return bool(_FILE.fullmatch(name)) or any(map(_FOLDER.fullmatch, folders))
