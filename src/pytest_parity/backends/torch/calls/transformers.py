"""How transformers' models are called."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from contextlib import nullcontext
from functools import cached_property
from types import FunctionType
from typing import Any, Callable, ContextManager

import torch

from ....core import deployed
from ...conventions import Convention, Interface, Slot, slots_of
from ...hf_folders import HfFolder
from ...outputs import values_in
from ...shipments import Code, Shipment
from ...spread_text import SpreadText
from ..code import code_of
from ..configs import config
from ..hf_loader import folder_of
from ..loading import computed_weights
from ..tensors import dtype_name
from .transformers_inputs import longest_text, setting, special_ids, usual_slots
from .transformers_spread import spread_text
from .transformers_towers import tower_inputs
from .transformers_uses import has_usual_generate, uses_of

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
    r"|.*(_embeds|_embeddings|_outputs|hidden_states?|attention_states)|mems|state"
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

    def kernels(self) -> dict[str, str]:
        options = ("attn_implementation", "experts_implementation")
        chosen = {name: getattr(self.model.config, f"_{name}", None) for name in options}
        return {name: kernel for name, kernel in chosen.items() if isinstance(kernel, str)}

    def interface(self) -> Interface:
        model = self.model
        is_seq2seq = model.config.is_encoder_decoder and "decoder_input_ids" in self._parameters
        known = {
            slot.name: slot for slot in usual_slots(model.config) if slot.name in self._parameters
        }
        main = model.main_input_name if model.main_input_name in known else next(iter(known), "")
        if self._takes_one_row():
            known[main] = known[main]._replace(shape=(1, None))
        return Interface(
            self.library,
            self._slots(known, main, is_seq2seq),
            self._task(),
            ids=special_ids(model.config),
            longest=longest_text(model.config),
            decodes=model.can_generate() and (is_seq2seq or main == "input_ids"),
            settings=config(model),
        )

    def _takes_one_row(self) -> bool:
        """A decoder's classifier finds each row's last token by the padding id, or refuses two."""
        is_of_a_decoder = self._task() == "sequence classification" and hasattr(self.model, "score")
        return is_of_a_decoder and "pad" not in special_ids(self.model.config)

    def _slots(self, known: dict[str, Slot], main: str, is_seq2seq: bool) -> tuple[Slot, ...]:
        slots = []
        for parameter in slots_of(self.model.forward):
            if parameter.name == "decoder_input_ids" and not is_seq2seq:
                continue
            # The signature has a default for nearly every input, even the main one.
            required = parameter.required or parameter.name in (main, "decoder_input_ids")
            slots.append(known.get(parameter.name, parameter)._replace(required=required))
        # Beside sound in frames or an image, a mask has a length and a meaning of its own.
        if main not in ("input_ids", "input_values"):
            return tuple(map(without_mask, slots))
        return tuple(slots)

    def _task(self) -> str:
        """In words, such as "masked LM" for `BertForMaskedLM`."""
        name = _task_in_name(type(self.model))
        if name == "ConditionalGeneration" and not self.model.config.is_encoder_decoder:
            name = "CausalLM"
        words = re.findall(r"Seq2Seq|[A-Z][a-z]+|[A-Z]+(?![a-z])", _TASKS.get(name, name))
        return " ".join(word if word.isupper() else word.lower() for word in words)

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        if "input_values" in inputs and self._task() == "pre training":
            fields = self._with_encoder_output(inputs, wanted)
        else:
            fields = self._forward(inputs)
        return values_in({name: value for name, value in fields.items() if _is_output(name, value)})

    def _forward(self, inputs: dict[str, Any]) -> dict[str, Any]:
        uncached = {"use_cache": False} if "use_cache" in self._parameters else {}
        return dict(self.model(**inputs, **uncached, return_dict=True))

    def _with_encoder_output(
        self, inputs: dict[str, Any], wanted: set[str] | None
    ) -> dict[str, Any]:
        """A model that is pretrained on sound has only its encoder in common with a port."""
        fields = {} if wanted == {"last_hidden_state"} else self._forward(inputs)
        if wanted is None or "last_hidden_state" in wanted:
            fields["last_hidden_state"] = self.model.base_model(**inputs)[0]
        return fields

    def step(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        tokens, seen = inputs[name], state.get("seen", 0)
        given = {**inputs, name: tokens[:, seen:], **state.get("carried", {})}
        if name == "input_ids" and "attention_mask" in self._parameters and self._is_attention():
            given["attention_mask"] = torch.ones_like(tokens)
        with self._noting_the_encoder(state):
            output = self.model(**given, use_cache=True, return_dict=True)
        carried = self._for_the_next_step(output)
        if "encoder_outputs" in carried and "encoded" in state:
            carried["encoder_outputs"] = state["encoded"]
        if carried:
            state.update(seen=tokens.shape[1], carried=carried)
        logits = output["logits"][:, -1]
        # A transducer has logits for each token at each frame of sound, and these are the last's.
        return logits[:, -1] if logits.dim() == 3 else logits

    def _noting_the_encoder(self, state: dict[str, Any]) -> ContextManager[Any]:
        """Some decoders want all of its output, such as a mask of its frames."""
        if not self.model.config.is_encoder_decoder or not hasattr(self.model, "get_encoder"):
            return nullcontext()
        encoder = self.model.get_encoder()
        if encoder in (self.model, self.model.base_model):  # transformers found none
            return nullcontext()
        hook: ContextManager[Any] = encoder.register_forward_hook(
            lambda module, args, output: state.update(encoded=output)
        )
        return hook

    def spread_text(self) -> SpreadText | None:
        return spread_text(self.model)

    def _for_the_next_step(self, output: Any) -> dict[str, Any]:
        """The cache and the encoder's result, as inputs. Empty if the model keeps no cache."""
        field = next((name for name in _CACHES if name in output), None)
        if field is None:
            return {}
        parameter = "cache" if "cache" in self._parameters else field
        carried = {parameter: output[field]}
        if output.get("encoder_last_hidden_state") is not None:
            carried["encoder_outputs"] = (output["encoder_last_hidden_state"],)
        return carried

    def _is_attention(self) -> bool:
        return setting("num_attention_heads", self.model.config) is not None

    def uses(self) -> dict[str, Callable[..., dict[str, Any]]]:
        return uses_of(self.model)

    def encoder(self) -> Any:
        return self.model.get_encoder()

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

    def tower_inputs(self) -> dict[str, Any] | None:
        return tower_inputs(self.model)

    def shipment(self) -> Shipment:
        shipment = super().shipment()
        spare_outputs, spare_weights = self._done_without()
        return shipment._replace(
            deployed={**shipment.deployed, **self._deployed()},
            optional_inputs=self._own_inputs(),
            precision=dtype_name(self.model.dtype),
            spare_outputs=tuple(spare_outputs),
            spare_weights=tuple(spare_weights),
            computed_weights=computed_weights(self.model),
        )

    def _deployed(self) -> deployed.Deployed:
        """The settings that `generate` and the pipelines act on."""
        model, settings = self.model, {}
        if model.can_generate():
            is_usual = has_usual_generate(model)
            stated = model.generation_config.to_dict()
            settings["generation"] = deployed.generation(stated, pads_with_end=is_usual)
            settings["timing"] = deployed.timing(vars(model.config), stated)
        if deployed.has_labels(self._task().title()):
            settings["labels"] = deployed.labels(vars(model.config))
        return settings

    def _done_without(self) -> tuple[list[str], list[str]]:
        """The outputs and the weights that the library itself has no use for in inference."""
        model, task = self.model, self._task()
        outputs, weights = list(_ON_THE_WAY), list(_FOR_TRAINING)
        if task != "features":
            outputs.append("last_hidden_state")
        # The library itself builds such a model without its pooler, for every task but one.
        if "add_pooling_layer" in inspect.signature(type(model).__init__).parameters:
            outputs.append("pooler_output")
            weights.append("pooler")
        if task == "pre training" and model.main_input_name == "input_values":
            outputs += _OF_PRETRAINING_ON_SOUND
            weights += ["quantizer", "project_*"]
        return outputs, weights

    def _own_inputs(self) -> tuple[str, ...]:
        """The optional tensors that are particular to this kind of model, as a layout's boxes."""
        parameters = inspect.signature(self.model.forward).parameters.values()
        tensors = [taken.name for taken in parameters if "Tensor" in str(taken.annotation)]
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


def without_mask(slot: Slot) -> Slot:
    """Leaves an input alone that is named as a mask, but is not one of padded tokens."""
    return slot._replace(role="other", shape=()) if slot.role == "mask" else slot


def _task_in_name(model_class: type) -> str:
    """A subclass of the user's may have any name, so its bases are asked too."""
    for base in model_class.__mro__:
        ending = re.search(r"For([A-Z]\w*)$|(LMHead)Model$", base.__name__)
        if ending:
            return ending[1] or ending[2]
    return "Features"


def _is_output(name: str, value: Any) -> bool:
    """A cache is none, and nor is a tuple with a result of each block."""
    return bool(torch.is_tensor(value)) or not (name in _CACHES or _INNER.fullmatch(name))
