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
        halves = [_table(getattr(model, name, None)) is not None for name in ("encoder", "decoder")]
        if halves[1]:
            return "seq2seq LM" if halves[0] else "" if hasattr(model, "encoder") else "causal LM"
        return "masked LM" if halves[0] else ""

    def interface(self) -> Interface:
        model, task = self.model, self._task
        if not task:
            return super().interface()
        if task in ("CTC", "features"):
            # Some count a row's frames by their share of the batch, which no port of theirs does.
            by_share = any(hasattr(each, "forward_padding_mask") for each in model.modules())
            wave = Slot("input_values", "waveform", (None, None))
            return Interface(self.library, (wave, *[_MASK] * (not by_share)), task)
        first = getattr(model, "encoder", None) or model.decoder
        slots = [Slot("input_ids", "tokens", (None, None), "int64", size=len(first.dictionary))]
        if task == "seq2seq LM":
            size = len(model.decoder.dictionary)
            slots.append(Slot("decoder_input_ids", "target", (None, None), "int64", size=size))
        words = first.dictionary
        ids = {"pad": words.pad(), "bos": words.bos(), "eos": words.eos(), "start": words.eos()}
        longest = int(first.max_positions() or 0)
        face = Interface(self.library, (*slots, _MASK), task, ids, longest, task != "masked LM")
        return face._replace(spare=("last_hidden_state",))

    def shipment(self) -> Shipment:
        if not self._task:
            return Shipment()
        # Where `interface` offers no mask, a port's is not to be held against fairseq's.
        return Shipment(spare_weights=_FOR_TRAINING, no_place_for=("mask", "types"))

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        model, task, mask = self.model, self._task, inputs.get("attention_mask")
        if not task:
            return super().outputs(inputs, wanted)
        if "input_values" in inputs:
            padding = None if mask is None or mask.all() else mask == 0
            given = {"source": inputs["input_values"], "padding_mask": padding}
            if task == "CTC":
                return {"logits": model(**given)["encoder_out"].transpose(0, 1)}
            return {"last_hidden_state": model(**given, mask=False, features_only=True)["x"]}
        arguments = self._source(inputs)[: 2 if task == "seq2seq LM" else 1]
        arguments += [inputs["decoder_input_ids"]] if task == "seq2seq LM" else []
        ways: dict[str, dict[str, Any]] = {
            "logits": {},
            "last_hidden_state": {"features_only": True},
        }
        for head in getattr(model, "classification_heads", ()):
            ways[f"classification_heads.{head}"] = {"classification_head_name": head}
        return {
            name: model(*arguments, **how)[0]
            for name, how in ways.items()
            if wanted is None or name in wanted
        }

    def _source(self, inputs: dict[str, Any]) -> list[Any]:
        """The tokens and their lengths. fairseq knows padding by its id."""
        tokens, mask = inputs["input_ids"], inputs.get("attention_mask")
        pad = (getattr(self.model, "encoder", None) or self.model.decoder).dictionary.pad()
        tokens = tokens if mask is None else tokens.masked_fill(mask == 0, pad)
        return [tokens, tokens.ne(pad).sum(1)]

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


def _table(half: Any) -> Any:
    return getattr(getattr(half, "sentence_encoder", half), "embed_tokens", None)
