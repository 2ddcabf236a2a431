"""How fairseq's models are called. Their outputs get the names that transformers gives them."""

from __future__ import annotations

from typing import Any

from ...conventions import Convention, Interface, Slot
from ...shipments import Shipment

_MASK = Slot("attention_mask", "mask", (None, None), "int64", required=False)
# The parts of a model of sound that only its pretraining runs.
_FOR_TRAINING = (
    "*mask_emb",
    "*label_embs_concat",
    "*quantizer",
    "*project_q",
    "*project_inp",
    "*final_proj",
    "*target_glu",
)


class Fairseq(Convention):
    library = "fairseq"

    @property
    def _task(self) -> str:
        model = self.model
        if hasattr(model, "w2v_encoder"):
            return "CTC"
        if hasattr(model, "feature_extractor"):
            return "features"
        encodes_tokens = _takes_tokens(getattr(model, "encoder", None))
        decodes_tokens = _takes_tokens(getattr(model, "decoder", None))
        if encodes_tokens:
            return "seq2seq LM" if decodes_tokens else "masked LM"
        if decodes_tokens and not hasattr(model, "encoder"):
            return "causal LM"
        return ""

    @property
    def _first_half(self) -> Any:
        """The encoder or else the decoder: the one that is given `input_ids`."""
        return getattr(self.model, "encoder", None) or self.model.decoder

    def interface(self) -> Interface:
        task = self._task
        if not task:
            return super().interface()
        if task in ("CTC", "features"):
            return self._interface_for_sound(task)
        return self._interface_for_text(task)

    def _interface_for_sound(self, task: str) -> Interface:
        slots = [Slot("input_values", "waveform", (None, None))]
        # Some count a row's frames by their share of the batch, which no port of theirs does.
        if not any(hasattr(module, "forward_padding_mask") for module in self.model.modules()):
            slots.append(_MASK)
        return Interface(self.library, tuple(slots), task)

    def _interface_for_text(self, task: str) -> Interface:
        words = self._first_half.dictionary
        slots = [Slot("input_ids", "tokens", (None, None), "int64", size=len(words))]
        if task == "seq2seq LM":
            size = len(self.model.decoder.dictionary)
            slots.append(Slot("decoder_input_ids", "target", (None, None), "int64", size=size))
        return Interface(
            self.library,
            (*slots, _MASK),
            task,
            ids={"pad": words.pad(), "bos": words.bos(), "eos": words.eos(), "start": words.eos()},
            longest=int(self._first_half.max_positions() or 0),
            decodes=task != "masked LM",
            spare=("last_hidden_state",),
        )

    def shipment(self) -> Shipment:
        if not self._task:
            return Shipment()
        # Where `interface` offers no mask, a port's is not to be held against fairseq's.
        return Shipment(spare_weights=_FOR_TRAINING, no_place_for=("mask", "types"))

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        if not self._task:
            return super().outputs(inputs, wanted)
        if "input_values" in inputs:
            return self._outputs_for_sound(inputs)
        return self._outputs_for_text(inputs, wanted)

    def _outputs_for_sound(self, inputs: dict[str, Any]) -> dict[str, Any]:
        mask = inputs.get("attention_mask")
        padding = None if mask is None or mask.all() else mask == 0
        given = {"source": inputs["input_values"], "padding_mask": padding}
        if self._task == "CTC":
            return {"logits": self.model(**given)["encoder_out"].transpose(0, 1)}
        return {"last_hidden_state": self.model(**given, mask=False, features_only=True)["x"]}

    def _outputs_for_text(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        """Each output takes a call of its own, with other keywords."""
        tokens, lengths = self._source(inputs)
        arguments = [tokens]
        if self._task == "seq2seq LM":
            arguments += [lengths, inputs["decoder_input_ids"]]
        keywords_for: dict[str, dict[str, Any]] = {
            "logits": {},
            "last_hidden_state": {"features_only": True},
        }
        for head in getattr(self.model, "classification_heads", ()):
            keywords_for[f"classification_heads.{head}"] = {"classification_head_name": head}
        return {
            name: self.model(*arguments, **keywords)[0]
            for name, keywords in keywords_for.items()
            if wanted is None or name in wanted
        }

    def _source(self, inputs: dict[str, Any]) -> tuple[Any, Any]:
        """The tokens and their lengths. fairseq knows padding by its id."""
        tokens, mask = inputs["input_ids"], inputs.get("attention_mask")
        pad = self._first_half.dictionary.pad()
        if mask is not None:
            tokens = tokens.masked_fill(mask == 0, pad)
        return tokens, tokens.ne(pad).sum(1)

    def step(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        if "decoder_input_ids" in inputs and "encoded" not in state:
            state["encoded"] = self.model.encoder(*self._source(inputs))
        tokens, cache = inputs[name], state.setdefault("incremental_state", {})
        # With a cache, the decoder reads only the last token that it is given.
        for length in range(state.get("seen", 0) + 1, tokens.shape[1] + 1):
            logits = self.model.decoder(
                tokens[:, :length], encoder_out=state.get("encoded"), incremental_state=cache
            )[0]
        state["seen"] = tokens.shape[1]
        return logits[:, -1]


def _takes_tokens(half: Any) -> bool:
    """Of an encoder or a decoder. RoBERTa's keeps its table one level down."""
    holder = getattr(half, "sentence_encoder", half)
    return getattr(holder, "embed_tokens", None) is not None
