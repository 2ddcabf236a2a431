"""How transformers' models are called."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from functools import cached_property
from types import FunctionType
from typing import Any

import torch

from ....core import deployed
from ...conventions import Convention, Interface, Slot, slots_of
from ...hf_folders import HfFolder
from ...outputs import values_in
from ...shipments import Code, Shipment
from ..code import code_of
from ..configs import config
from ..hf_loader import folder_of
from ..loading import computed_weights
from ..tensors import dtype_name

_CACHES = ("cache", "past_key_values", "cache_params", "state")
_TASKS = {"ConditionalGeneration": "Seq2SeqLM", "LMHead": "CausalLM"}
# Inner results, which a config may ask for. `bisect` sees them as the model runs.
_INNER = re.compile(r"(.*_)?(hidden_states|attentions|router_logits|model_output|mems)")
# These lead to the main output or serve training, so a port that leaves them out loses nothing.
_ON_THE_WAY = (
    "encoder_last_hidden_state",
    "extract_features",
    "image_hidden_states",
    "audio_hidden_states",
    "rope_deltas",
    "loss",
    "aux_loss",
)
# The inputs that most models take, those for training, and those that stand for inner results.
_USUAL_INPUTS = re.compile(
    r"((en|de)coder_)?(input_ids|attention_mask|position_ids)|token_type_ids|logits_to_keep"
    r"|.*(label|target|head_mask|cache|past_key).*|(start|end)_positions|future_.*|bool_masked_pos"
    r"|mask_time_indices|sampled_negative_indices|is_impossible|cls_index|p_mask"
    r"|.*(_embeds|_embeddings|_outputs|hidden_states?)|mems|state"
)
_FOR_TRAINING = ("*masked_spec_embed", "*mask_token")
_OF_PRETRAINING_ON_SOUND = [
    "projected_states",
    "projected_quantized_states",
    "codevector_perplexity",
]
# `generate` and the pipelines read these in a model's config.
_READ_IN_GENERATING = ("is_encoder_decoder", "task_specific_params", "prefix")
_OF_A_GENERATION_CONFIG = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
)


class Transformers(Convention):
    library = "transformers"

    @cached_property
    def _parameters(self) -> set[str]:
        return set(inspect.signature(self.model.forward).parameters)

    def interface(self) -> Interface:
        model, whole = self.model, self.model.config
        text = getattr(whole, "get_text_config", lambda: whole)()
        seq2seq = whole.is_encoder_decoder and "decoder_input_ids" in self._parameters
        known = {slot.name: slot for slot in self._known(text) if slot.name in self._parameters}
        main = model.main_input_name if model.main_input_name in known else next(iter(known), "")
        needed = {main, *["decoder_input_ids"] * seq2seq}
        slots = [
            known.get(slot.name, slot)._replace(required=slot.required or slot.name in needed)
            for slot in slots_of(model.forward)
            if slot.name != "decoder_input_ids" or seq2seq
        ]
        # Beside sound in frames or an image, a mask has a length and a meaning of its own.
        if main not in ("input_ids", "input_values"):
            slots = [s._replace(role="other", shape=()) if s.role == "mask" else s for s in slots]
        names = {"pad": "pad", "bos": "bos", "eos": "eos", "start": "decoder_start"}
        ids = {k: _setting(f"{name}_token_id", whole, text) for k, name in names.items()}
        return Interface(
            self.library,
            tuple(slots),
            self._task(),
            {name: value for name, value in ids.items() if type(value) is int and value >= 0},
            max(_setting("max_position_embeddings", text) or 0, 0),
            decodes=model.can_generate() and (seq2seq or main == "input_ids"),
            settings=config(model),
        )

    def _known(self, text: Any) -> list[Slot]:
        whole = self.model.config
        vision = getattr(whole, "vision_config", None) or getattr(whole, "encoder", None) or whole
        side = getattr(vision, "image_size", None)
        sides = tuple(side) if isinstance(side, (list, tuple)) else (side, side)
        frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
        image = (None, *frames, getattr(vision, "num_channels", 3), *sides[-2:])
        bins = _setting("num_mel_bins", whole)
        sound: Any = (None, 1, None) if hasattr(whole, "codebook_size") else (None, None)
        if bins and hasattr(whole, "max_length") and not whole.is_encoder_decoder:
            sound = None, whole.max_length, bins
        widths = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")
        features: Any = (None, None, next(filter(None, (_setting(n, whole) for n in widths)), None))
        if bins and hasattr(whole, "max_source_positions"):
            features = None, bins, 2 * whole.max_source_positions
        target = _setting("tgt_vocab_size", whole) or _setting("vocab_size", text) or 0
        source = _setting("src_vocab_size", whole) or _setting("vocab_size", text) or 0
        spectral = len(sound) == 3 and sound[1] != 1
        types = _setting("type_vocab_size", text) or 0
        return [
            Slot("input_ids", "tokens", (None, None), "int64", size=source),
            Slot("pixel_values", "image", image),
            Slot("input_values", "features" if spectral else "waveform", sound),
            Slot("input_features", "features", features),
            Slot("decoder_input_ids", "target", (None, None), "int64", size=target),
            Slot("token_type_ids", "types", (None, None), "int64")
            if types > 1
            else Slot("token_type_ids", "other"),
        ]

    def _task(self) -> str:
        kinds = (each.__name__ for each in type(self.model).__mro__)
        found = next(
            filter(None, (re.search(r"For([A-Z]\w*)$|(LMHead)Model$", k) for k in kinds)), None
        )
        name = (found[1] or found[2]) if found else "Features"
        if name == "ConditionalGeneration" and not self.model.config.is_encoder_decoder:
            name = "CausalLM"
        words = re.findall(r"Seq2Seq|[A-Z][a-z]+|[A-Z]+(?![a-z])", _TASKS.get(name, name))
        return " ".join(word if word.isupper() else word.lower() for word in words)

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        found: dict[str, Any] = {}
        # A model that is pretrained on sound has only its encoder in common with a port.
        bare = "input_values" in inputs and self._task() == "pre training"
        if not bare or wanted != {"last_hidden_state"}:
            uncached = {"use_cache": False} if "use_cache" in self._parameters else {}
            found.update(self.model(**inputs, **uncached, return_dict=True))
        if bare and (wanted is None or "last_hidden_state" in wanted):
            found["last_hidden_state"] = self.model.base_model(**inputs)[0]
        results = {
            name: each
            for name, each in found.items()
            if torch.is_tensor(each) or not (name in _CACHES or _INNER.fullmatch(name))
        }
        return values_in(results)

    def step(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        tokens, seen = inputs[name], state.get("seen", 0)
        given = {**inputs, name: tokens[:, seen:], **state.get("carried", {})}
        if name == "input_ids" and "attention_mask" in self._parameters and self._is_attention():
            given["attention_mask"] = torch.ones_like(tokens)
        output = self.model(**given, use_cache=True, return_dict=True)
        held = [key for key in _CACHES if key in output][:1]
        carried = {"cache" if "cache" in self._parameters else key: output[key] for key in held}
        if carried:
            if output.get("encoder_last_hidden_state") is not None:
                carried["encoder_outputs"] = (output["encoder_last_hidden_state"],)
            state.update(seen=tokens.shape[1], carried=carried)
        return output["logits"][:, -1]

    def _is_attention(self) -> bool:
        return _setting("num_attention_heads", self.model.config) is not None

    def retied(self) -> set[str]:
        names = self.adapter.saved_names(self.model)
        counts = Counter(names.values())
        listed = getattr(self.model, "all_tied_weights_keys", None) or self.model._tied_weights_keys
        return {name for name in listed or () if counts[names.get(name, "")] > 1}

    def saving(self) -> tuple[str, dict[str, Any]]:
        """transformers 5 goes back to the released checkpoints' names, which other tools expect."""
        file, changed = super().saving()
        try:
            from transformers.core_model_loading import revert_weight_conversion
        except ImportError:  # earlier releases have one set of names
            return file, changed
        state = self.model.state_dict()
        names = {id(tensor): name for name, tensor in state.items()}
        for name, tensor in revert_weight_conversion(self.model, dict(state)).items():
            if tensor is not state.get(name):
                changed[name] = names.get(id(tensor), tensor)
        return file, changed

    def save(self, folder: str) -> bool:
        self.model.config.architectures = [type(self.model).__name__]
        self.model.config.save_pretrained(folder)
        return True

    def folder(self) -> HfFolder | None:
        return folder_of(self.model)

    def shipment(self) -> Shipment:
        model, shipment = self.model, super().shipment()
        settings = dict(shipment.deployed)
        if model.can_generate():
            is_usual = type(model).generate.__qualname__ == "GenerationMixin.generate"
            stated = model.generation_config.to_dict()
            settings["generation"] = deployed.generation(stated, pads_with_end=is_usual)
        if deployed.has_labels(self._task().title()):
            settings["labels"] = deployed.labels(vars(model.config))
        outputs, weights = list(_ON_THE_WAY), list(_FOR_TRAINING)
        if self._task() != "features":
            outputs.append("last_hidden_state")
        # The library itself builds such a model without its pooler, for every task but one.
        if "add_pooling_layer" in inspect.signature(type(model).__init__).parameters:
            outputs.append("pooler_output")
            weights.append("pooler")
        if self._task() == "pre training" and model.main_input_name == "input_values":
            outputs += _OF_PRETRAINING_ON_SOUND
            weights += ["quantizer", "project_*"]
        return shipment._replace(
            deployed=settings,
            optional_inputs=self._own_inputs(),
            precision=dtype_name(model.dtype),
            spare_outputs=tuple(outputs),
            spare_weights=tuple(weights),
            computed_weights=computed_weights(model),
        )

    def _own_inputs(self) -> tuple[str, ...]:
        """The optional tensors that are particular to this kind of model, as a layout's boxes."""
        parameters = inspect.signature(self.model.forward).parameters.values()
        tensors = [each.name for each in parameters if "Tensor" in str(each.annotation)]
        return tuple(name for name in tensors if not _USUAL_INPUTS.fullmatch(name))

    def code(self) -> Code:
        import transformers

        code = code_of(
            self.model, machinery=machinery_of(transformers), passed_over=not_of_a_config
        )
        outside = _READ_IN_GENERATING if self.model.can_generate() else ()
        return code._replace(read_in_runs=(*code.read_in_runs, *outside))


def machinery_of(transformers: Any) -> tuple[type, ...]:
    return transformers.PreTrainedModel, transformers.GenerationMixin


def not_of_a_config(function: FunctionType) -> tuple[str, ...]:
    """Code that generates takes these from the generation config, and a warning changes nothing."""
    module = str(function.__globals__.get("__name__"))
    if not module.startswith("transformers."):
        return ()
    is_apart = ".generation" in module or function.__name__.startswith("warn_")
    return _OF_A_GENERATION_CONFIG if is_apart else ()


def _setting(name: str, *configs: Any) -> Any:
    values = (getattr(each, name, None) for each in configs)
    return next((value for value in values if value is not None), None)
