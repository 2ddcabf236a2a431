"""How the models of sentence-transformers are called: on tokens, through all their stages."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch

from ....core import deployed
from ... import sentence_stages
from ...conventions import Convention, Interface
from ...hf_folders import HfFolder
from ...outputs import values_in
from ...protocol import Adapter
from ...sentence_stages import Stage
from ...shipments import Code, Shipment
from ..code import code_of
from ..hf_loader import folder_of
from ..st_loader import STAGE_WEIGHTS
from ..st_stages import EMBEDDING, TOKENS
from .transformers import machinery_of, not_of_a_config
from .wrappers import seen_from

_ALWAYS_HANDED_ON = ("input_ids", "attention_mask", "token_type_ids")


class _WithStages(Convention):
    """`inner` is the convention of the model of transformers' in the first stage."""

    library = "transformers"  # whose tokenizer and config it has

    def __init__(self, adapter: Adapter, model: Any, inner: Convention) -> None:
        super().__init__(adapter, model)
        self.inner = inner

    def interface(self) -> Interface:
        # No stage reads BERT's pooler, whose output has the very shape of an embedding.
        return self.inner.interface()._replace(
            task="features", decodes=False, spare=("pooler_output",)
        )

    def folder(self) -> HfFolder | None:
        return self.inner.folder()

    def shipment(self) -> Shipment:
        shipment = seen_from(self.model, self.inner.model, self.inner.shipment())
        spare = [TOKENS]
        # Whoever has the tokens' vectors can pool them, but cannot make up a stage's weights.
        if _count_of_weights(self.model) == _count_of_weights(self.inner.model):
            spare.append(EMBEDDING)
        folder = self.folder()
        subfolders = folder.stages() if folder else []
        loaded = [f"{subfolder}/{name}" for subfolder in subfolders for name in STAGE_WEIGHTS]
        return shipment._replace(
            spare_outputs=(*shipment.spare_outputs, *spare), parts=(*shipment.parts, *loaded)
        )

    def stored_tokenizer(self) -> Any:
        return self._as_it_is_used(super().stored_tokenizer())

    def _as_it_is_used(self, tokenizer: Any) -> Any:
        """`do_lower_case` acts before the tokenizer, so it is in none of that one's files."""
        settings = self.shipment().deployed.get(sentence_stages.GROUP, {})
        if tokenizer is not None and settings.get("do_lower_case"):
            return _lower_casing(tokenizer)
        return tokenizer

    def code(self) -> Code:
        import transformers

        machinery = *machinery_of(transformers), *self._machinery()
        inner = [self.inner.model]
        return code_of(self.model, inner, machinery, passed_over=not_of_a_config)

    def _machinery(self) -> list[type]:
        return []


class SentenceFolder(_WithStages):
    """Of what an `st:` spec loads."""

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        takes_a_cache = "use_cache" in inspect.signature(self.inner.model.forward).parameters
        uncached = {"use_cache": False} if takes_a_cache else {}
        return values_in(self.model(**inputs, **uncached))

    def shipment(self) -> Shipment:
        shipment, folder = super().shipment(), folder_of(self.model)
        if folder is None:  # it is a copy of the one that was loaded
            return shipment
        # Early releases saved the model in a subfolder, and its stages are not listed there.
        return shipment._replace(deployed={**shipment.deployed, **folder.pooling()})

    def tokenizers(self) -> dict[str, Any]:
        tokenizers = self.inner.tokenizers()
        return {name: self._as_it_is_used(tokenizer) for name, tokenizer in tokenizers.items()}


class SentenceObject(_WithStages):
    """Of a `SentenceTransformer` or a `CrossEncoder`, as it is now, whatever its folder says."""

    def __init__(self, adapter: Adapter, model: Any, inner: Convention) -> None:
        super().__init__(adapter, model, inner)
        self._scores_pairs = any(kind.__name__ == "CrossEncoder" for kind in type(model).__mro__)

    def interface(self) -> Interface:
        interface = super().interface()
        slots = tuple(slot for slot in interface.slots if slot.name in _ALWAYS_HANDED_ON)
        task = "sequence classification" if self._scores_pairs else interface.task
        return interface._replace(slots=slots or interface.slots, task=task)

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        if not hasattr(self.model, "_first_module"):  # an older CrossEncoder has no stages
            return self.inner.outputs(inputs, wanted)
        features = dict(inputs)
        if "input_ids" in inputs:
            features.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
        features = self.model(features)
        if self._scores_pairs:  # its activation is compared as a setting
            return {"logits": features["scores"]}
        outputs = {name: features[name] for name in (EMBEDDING, TOKENS) if name in features}
        if EMBEDDING in outputs:
            outputs[EMBEDDING] = outputs[EMBEDDING][
                ..., : getattr(self.model, "truncate_dim", None)
            ]
        return outputs

    def shipment(self) -> Shipment:
        shipment = super().shipment()
        of_its_folder = "pooling", sentence_stages.GROUP, "generation"
        settings = {name: s for name, s in shipment.deployed.items() if name not in of_its_folder}
        settings.update(self._deployed())
        return shipment._replace(deployed=settings, optional_inputs=())

    def _deployed(self) -> deployed.Deployed:
        model, settings = self.model, {}
        whole = {name: getattr(model, name, None) for name in sentence_stages.SETTINGS_OF_THE_WHOLE}
        if self._scores_pairs:
            activation = {"activation_fn": _class_path(model.activation_fn)}
            whole.update(activation)
            config = {**vars(self.inner.model.config), "sentence_transformers": activation}
            settings["labels"] = deployed.labels(config)
        if hasattr(model, "_first_module"):
            stages = [Stage.of(_class_path(stage), _config_of(stage)) for stage in model]
            settings.update(sentence_stages.deployed_of(stages, whole, model.max_seq_length))
        return settings

    def tokenizers(self) -> dict[str, Any]:
        tokenizer = getattr(self.model, "tokenizer", None)
        if tokenizer is None:
            return {}
        first_stage = next(self.model.children())
        is_lower_cased = getattr(first_stage, "do_lower_case", False)
        return {"tokenizer": _lower_casing(tokenizer) if is_lower_cased else tokenizer}

    def _machinery(self) -> list[type]:
        """The library's own classes for the whole model also train, save and upload it."""
        bases = type(self.model).__mro__
        return [kind for kind in bases if kind.__module__.startswith("sentence_transformers.")]


def _count_of_weights(model: Any) -> int:
    return len(list(model.parameters()))


def _class_path(value: Any) -> str:
    """Or that of a function, which has a name of its own."""
    named = value if hasattr(value, "__name__") else type(value)
    return f"{named.__module__}.{named.__name__}"


def _config_of(stage: Any) -> dict[str, Any]:
    return dict(stage.get_config_dict()) if hasattr(stage, "get_config_dict") else {}


def _lower_casing(tokenizer: Any) -> Any:
    """What the library makes of a tokenizer under `do_lower_case`."""
    from tokenizers import normalizers

    if not tokenizer.is_fast or tokenizer.encode("The Train") == tokenizer.encode("the train"):
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    pipeline = tokenizer.backend_tokenizer
    others = [] if pipeline.normalizer is None else [pipeline.normalizer]
    pipeline.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
    return tokenizer
