"""The several graphs of one model, which are run in turn as optimum's runtime runs them."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Callable

import numpy as np

from ... import backends
from ...core.trees import Record
from ...errors import UsageError
from ..conventions import IMPLIED, Slot, implied
from ..watcher import Watcher
from .cache import find_cache
from .decoder import Decoder, declared_slot
from .model import OnnxModel, OtherGraphs, bound
from .recording import OnnxOpRecorder

# transformers' names for what the decoder of such a model takes, and what its encoder gives.
TARGET, ENCODED = "decoder_input_ids", "encoder_last_hidden_state"


class OnnxExport:
    """Takes what the model that it came from takes, by position or name, and gives its outputs."""

    def __init__(
        self, encoder: OnnxModel | None, prompt: OnnxModel, step: OnnxModel, switch: str
    ) -> None:
        self.encoder = encoder
        self.decoder = Decoder(prompt, step, find_cache(prompt.graph, step.graph), switch)
        self.parts = list(dict.fromkeys(filter(None, (encoder, prompt, step))))
        self.watcher: Watcher | None = None
        self.recording: OnnxOpRecorder | None = None
        self.other_graphs = OtherGraphs()
        self.warnings = list(dict.fromkeys(text for part in self.parts for text in part.warnings))
        self.uses_tf32 = any(part.uses_tf32 for part in self.parts)
        self.input_names = [slot.name for slot in self.slots]

    def __repr__(self) -> str:
        return f"<{', '.join(part.label for part in self.parts)}: ({', '.join(self.input_names)})>"

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        """The decoder's tokens come before its other inputs, since those follow their shape."""
        decoder, tokens = self.decoder, self._tokens
        others = [slot for slot in decoder.slots(decoder.prompt) if slot.name != tokens.name]
        others = [slot for slot in others if not decoder.fills(slot.name)]
        if self.encoder is None:
            return (tokens, *others)
        # Its own mask and positions are filled in, as their names would be taken for the encoder's.
        wanted = [slot for slot in others if slot.required and slot.name not in self._wiring]
        return (*self._encoder_slots, tokens._replace(name=TARGET, role="target"), *wanted)

    @cached_property
    def _encoder_slots(self) -> tuple[Slot, ...]:
        assert self.encoder is not None
        return tuple(declared_slot(self.encoder.graph, name) for name in self.encoder.input_names)

    @cached_property
    def _tokens(self) -> Slot:
        prompt = self.decoder.prompt
        slots = self.decoder.slots(prompt)
        tokens = next((slot for slot in slots if slot.role in ("tokens", "target")), None)
        if tokens is None:
            raise UsageError(
                f"onnx:{prompt.graph.path} takes no tokens, but {', '.join(prompt.input_names[:3])}"
                ", so it is not known how the graphs beside it feed it; name one file, and "
                "compare it with that part of the model in parity.bisect"
            )
        return tokens

    @cached_property
    def _wiring(self) -> dict[str, str]:
        """For each input of the decoder that describes the source: "states", or their "mask"."""
        wiring = {}
        for model in (self.decoder.prompt, self.decoder.step):
            slots, graph = self.decoder.slots(model), model.graph
            states = [slot.name for slot in slots if slot.required and _is_sequence(slot)]
            wiring.update(dict.fromkeys(states[:1], "states"))
            source_axes = {graph.axis_names(name)[1] for name in states[:1]} - {""}
            for slot in slots:
                is_as_long = not source_axes.isdisjoint(graph.axis_names(slot.name)[1:])
                if slot.role == "mask" and ("encoder" in slot.name or is_as_long):
                    wiring[slot.name] = "mask"
        return wiring

    def __call__(self, /, *args: Any, **kwargs: Any) -> Record:
        inputs = bound(self.input_names, args, kwargs)
        return Record(self._shown(self._outputs, inputs))

    def next_logits(self, inputs: dict[str, Any], state: dict[str, Any]) -> Any:
        """After all the decoder's tokens. `state` is kept between steps."""

        def step(given: dict[str, Any]) -> Any:
            if "encoded" not in state:
                state["encoded"] = self._encoded(given)
            fed = self._for_the_decoder(given, state["encoded"])
            return self.decoder.next_logits(fed, self._tokens.name, state)

        return self._shown(step, inputs)

    def _outputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        encoded = self._encoded(inputs)
        outputs = self.decoder.outputs(self._for_the_decoder(inputs, encoded))
        if self.encoder is not None:
            main, *others = self.encoder.output_names
            outputs.setdefault(ENCODED, encoded[main])
            unused = (name for name in others if name not in self.decoder.prompt.input_names)
            outputs.update({f"encoder_{name}": encoded[name] for name in unused})
        return outputs

    def _encoded(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The encoder's outputs, and the mask that it was given."""
        if self.encoder is None:
            return {}
        slots = self._encoder_slots
        main_first = sorted(slots, key=lambda slot: slot.role in IMPLIED)
        given = implied(slots, {s.name: inputs[s.name] for s in main_first if s.name in inputs})
        masks = {slot.name: given[slot.name] for slot in slots if slot.role == "mask"}
        return {**masks, **self.encoder(**given)}

    def _for_the_decoder(self, inputs: dict[str, Any], encoded: dict[str, Any]) -> dict[str, Any]:
        """With its tokens first."""
        if self.encoder is None:
            return {self._tokens.name: inputs[self._tokens.name], **inputs}
        fed = {self._tokens.name: inputs[TARGET]}
        own = self.input_names[self.input_names.index(TARGET) + 1 :]
        fed.update({name: inputs[name] for name in own})
        states = encoded[self.encoder.output_names[0]]
        sources = {"states": states, "mask": self._mask_of(states, encoded)}
        for name, source in self._wiring.items():
            # An encoder that shortens its input gives the shorter mask as well.
            fed[name] = encoded[name] if name in self.encoder.output_names else sources[source]
        return fed

    def _mask_of(self, states: Any, encoded: dict[str, Any]) -> Any:
        masks = (encoded[slot.name] for slot in self._encoder_slots if slot.role == "mask")
        fitting = (mask for mask in masks if mask.shape == states.shape[:2])
        return next(fitting, np.ones(states.shape[:2], np.int64))

    def _shown(self, run: Callable[[dict[str, Any]], Any], inputs: dict[str, Any]) -> Any:
        """As one call of one model, to a check that looks on."""
        arrays = {name: backends.export(value).values() for name, value in inputs.items()}
        if self.watcher is None:
            return run(arrays)
        try:
            for part in self.parts:
                part.watcher, part.recording = self.watcher, self.recording
            return self.watcher.passing("", "out", run(self.watcher.passing("", "in", arrays)))
        finally:
            for part in self.parts:
                part.watcher = part.recording = None


def _is_sequence(slot: Slot) -> bool:
    """Of vectors, in rows."""
    return "float" in slot.dtype and len(slot.shape) == 3
