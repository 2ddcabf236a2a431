"""The files and the length limit of sentence-transformers, where its settings are compared."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...backends.hf_folders import STAGE_FILES
from ...backends.sentence_stages import GROUP
from ...backends.tokenizers import Tokenizer
from ...core.settings import SettingDifference
from ...inputs.shipped import ShippedModel
from ...phrases import listed
from ...results import Check
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..examining.pair import Models, Pair

# The library names the folder of a stage by its place and its class, as in 1_Pooling.
_STAGE_CONFIG = re.compile(r"\d+_\w+/config\.json")
# Those that act on the text before a model is run, or on its embeddings afterwards.
_AROUND_THE_MODEL = re.compile(
    r"prompts\..*|default_prompt_name|pooling\.include_prompt|max_seq_length|similarity_fn_name"
)
_INCLUDE_PROMPT = "pooling.include_prompt"
_OF_A_BARE_CLASSIFIER = {"stages", "max_seq_length", "activation_fn"}
_TRUNCATION = "truncation"


def _settings_of(models: Models) -> list[dict[str, Any]]:
    """Empty for a side with no stages."""
    return [model.shipment.deployed.get(GROUP, {}) for model in models]


def is_judged_as_settings(path: str, models: Models) -> bool:
    """Two releases write the same stages in other words, so their files would differ."""
    if path not in STAGE_FILES and not _STAGE_CONFIG.fullmatch(path):
        return False
    stated = list(filter(None, _settings_of(models)))
    if len(stated) != 1:
        return bool(stated)
    # An export has no place for them. A cross-encoder's say no more than its config and tokenizer.
    is_bare = stated[0]["stages"] == "Transformer" and stated[0].keys() <= _OF_A_BARE_CLASSIFIER
    return is_bare or any(model.shipment.is_export for model in models)


def is_code_of_a_stage(path: str, models: Models) -> bool:
    """No loader of ours runs it, though the library would."""
    module, suffix = posixpath.splitext(path)
    listings = (stated.get("stages", "") for stated in _settings_of(models))
    kinds = [kind for listing in listings for kind in listing.split(", ")]
    return suffix == ".py" and any(kind.startswith(f"{module}.") for kind in kinds)


def lone_stage_settings(models: Models) -> Iterator[Gap]:
    """A note of what the users of an export have to apply themselves."""
    if not any(model.shipment.is_export for model in models):
        return
    settings = _settings_of(models)
    for model, stated, others in zip(models, settings, reversed(settings)):
        around = [
            f"{name}={v!r}" for name, v in stated.items() if _AROUND_THE_MODEL.fullmatch(name)
        ]
        if around and not others:
            yield Gap(GapKind.NO_SUCH_THING, side=model.label, facts=(listed(around),))


def pooled_prompts(pair: Pair) -> Iterator[SettingDifference]:
    """An export that pools takes in every token, where its source may leave its prompts out."""
    ref, cand = _settings_of(pair.models)
    has_prompts = any(name.startswith("prompts.") for name in ref)
    if cand or not has_prompts or ref.get(_INCLUDE_PROMPT) is not False:
        return
    reference, candidate = (model.shipment for model in pair.models)
    is_pooled = any(route[0] == "sentence_embedding" for route in pair.gives[0].values())
    takes_the_last = reference.deployed.get("pooling") == {"pooling": "lasttoken"}
    if candidate.is_export and is_pooled and not takes_the_last:
        yield SettingDifference(_INCLUDE_PROMPT, False, True)


def without_overruled_limit(check: Check, models: Models) -> Check:
    """Of two tokenizers. `max_seq_length` takes the place of a tokenizer's own limit."""
    others = tuple(finding for finding in check.findings if finding.candidate != _TRUNCATION)
    if len(others) == len(check.findings) or not _only_an_idle_limit_differs(models):
        return check
    rows = tuple(row for row in check.rows if row.path != _TRUNCATION)
    return replace(check, rows=rows, findings=others)


def _only_an_idle_limit_differs(models: Models) -> bool:
    ref_limit, cand_limit = (settings.get("max_seq_length") for settings in _settings_of(models))
    if not (ref_limit or cand_limit):
        return False
    ref, cand = map(_truncation_of, models)
    if ref["side"] != cand["side"]:
        return False
    if ref_limit and cand_limit:  # a difference between these is reported among the settings
        return True
    return bool((ref_limit or ref["length"]) == (cand_limit or cand["length"]))


def _truncation_of(model: ShippedModel) -> dict[str, Any]:
    return Tokenizer(model.label, model.tokenizers["tokenizer"]).truncation() or {}
