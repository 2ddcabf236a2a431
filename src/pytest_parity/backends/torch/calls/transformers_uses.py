"""What users do with a model of transformers' beyond its forward pass: generate, and score labels.

Two right models part at the first near tie, so their tokens cannot be compared as they come. Here
`generate` is handed made-up logits in the place of the model's, the same on both sides. So both go
through the same prefixes, in any precision, and the model's own logits are set aside to be judged.
"""

from __future__ import annotations

import copy
import inspect
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import torch

from ...generating import BEAMS, GENERATE, SAMPLING, Script, made_up_logits
from ...introspection import patched
from ...shipments import OF_ONE_TOWER
from ..hf_loader import _quietly
from ..tensors import unmoded

# With fewer, the beams seldom change places.
_BEAMS = 3
# A lower score is a ban, which releases write as minus infinity or as the least float.
_BANNED = -1e4
# A step takes a further pass for guidance, or to tell a language. More mean that it will not stop.
_PASSES_PER_STEP = 3
# These need a tokenizer or a clock, or would compile our hooks.
_SET_ASIDE = {"stop_strings": None, "max_time": None, "disable_compile": True}
_CHOOSERS = ("topk", "argmax", "sort")
_UNSCORED = -100  # a label that the loss leaves out


def uses_of(model: Any) -> dict[str, Callable[..., Any]]:
    uses: dict[str, Callable[..., Any]] = {}
    if model.can_generate():
        uses[GENERATE] = partial(_generate, model)
    if model.config.is_encoder_decoder and "labels" in inspect.signature(model.forward).parameters:
        uses["scoring labels"] = partial(_score_labels, model)
    # The users of a model of two towers mostly call these, and its forward pass may not.
    if hasattr(model, "get_text_features"):
        for name in OF_ONE_TOWER:
            if hasattr(model, name):
                uses[name] = partial(_features, getattr(model, name))
    return uses


def _features(method: Callable[..., Any], inputs: dict[str, Any]) -> dict[str, Any]:
    taken = inspect.signature(method).parameters
    features = method(**{name: value for name, value in inputs.items() if name in taken})
    # Before transformers 5, it gave the tensor alone.
    return {"features": features if torch.is_tensor(features) else features["pooler_output"]}


def has_usual_generate(model: Any) -> bool:
    """Some of transformers' models have their own. What a port's does, only running it shows."""
    owners = [kind for kind in type(model).__mro__ if "generate" in vars(kind)]
    built_in = [kind.__name__ for kind in owners if kind.__module__.startswith("transformers.")]
    return built_in[:1] == ["GenerationMixin"]


def _score_labels(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The model makes its decoder's input from labels, with its config's start and padding."""
    given = dict(inputs)
    labels = given.pop("decoder_input_ids").clone()
    labels[0, 0] = _UNSCORED
    return {"logits": model(**given, labels=labels, return_dict=True)["logits"]}


def _generate(
    model: Any, inputs: dict[str, Any], stated_script: Any, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """`settings` take the place of those fields of its generation config."""
    import transformers

    script, config = Script(*stated_script), _config_with(model.generation_config, settings)
    stand_in = _StandIn(script)
    options = _options_for(script, config)
    if model.config.is_encoder_decoder and not _has_a_start(config):
        options["decoder_start_token_id"] = 0  # which its users must give as well
    # Whisper would go on through the sound, and return no scores.
    if "force_unique_generate_call" in inspect.signature(model.generate).parameters:
        options["force_unique_generate_call"] = True
    with ExitStack() as stack:
        stack.enter_context(_quietly())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # of our options, which the user cannot change
        stack.enter_context(patched(model, "generation_config", config))
        stack.enter_context(stand_in.within(model))
        processors = transformers.LogitsProcessorList([stand_in])
        output = model.generate(**inputs, **options, logits_processor=processors)
    if not (stand_in.logits and isinstance(output, Mapping) and output.get("scores")):
        raise TypeError("its generate takes no logits_processor, or returns no scores")
    scores = torch.stack(list(output["scores"]), 1)
    return {
        "tokens": output["sequences"],
        "scores": scores.masked_fill(scores < _BANNED, 0),
        "logits": torch.stack(stand_in.logits, 1),
    }


def _has_a_start(config: Any) -> bool:
    return config.decoder_start_token_id is not None or config.bos_token_id is not None


def _config_with(config: Any, settings: Mapping[str, Any]) -> Any:
    changed = copy.deepcopy(config)
    for name, value in _SET_ASIDE.items():
        if hasattr(changed, name):
            setattr(changed, name, value)
    for name, value in settings.items():
        setattr(changed, name, value)
    return changed


def _options_for(script: Script, config: Any) -> dict[str, Any]:
    """What its settings choose already is left unsaid, so that a default in its code shows."""
    options: dict[str, Any] = {
        "max_new_tokens": script.steps,
        "return_dict_in_generate": True,
        "output_scores": True,
    }
    samples, has_beams = script.search == SAMPLING, script.search == BEAMS
    if bool(config.do_sample) != samples:
        options["do_sample"] = samples
    if ((config.num_beams or 1) > 1) != has_beams:
        options["num_beams"] = _BEAMS if has_beams else 1
    if (config.num_return_sequences or 1) > 1:
        options["num_return_sequences"] = 1
    return options


class _StandIn:
    """Takes the model's logits, and hands on made-up ones. As a processor, it counts the steps."""

    def __init__(self, script: Script) -> None:
        self.logits: list[Any] = []  # the model's own, by step
        self._script = script
        self._latest: Any = None
        self._depth = self._passes = 0
        self._is_choosing = False  # a token, between two passes

    def __call__(self, tokens: Any, scores: Any) -> Any:
        self.logits.append(self._latest)
        return scores

    @contextmanager
    def within(self, model: Any) -> Iterator[None]:
        """A model of several parts may leave the generating to one of them, as BLIP-2 does."""
        with ExitStack() as stack:
            stack.enter_context(patched(torch, "multinomial", self._draw))
            for name in _CHOOSERS:
                chooser = partial(self._choose, getattr(torch, name))
                stack.enter_context(patched(torch, name, chooser))
            for part in model.modules():
                if hasattr(part, "can_generate") and part.can_generate():
                    stack.callback(part.register_forward_pre_hook(self._enter).remove)
                    stack.callback(part.register_forward_hook(self._leave).remove)
            yield

    def _enter(self, part: Any, arguments: Any) -> None:
        self._depth += 1
        self._is_choosing = False

    def _leave(self, part: Any, arguments: Any, output: Any) -> None:
        self._depth -= 1
        if self._depth:  # the outer model may still change these logits
            return
        self._passes += 1
        self._is_choosing = True
        if self._passes > _PASSES_PER_STEP * self._script.steps:
            raise RuntimeError("its generate does not stop at max_new_tokens")
        self._latest = output["logits"][:, -1].clone()
        made_up = made_up_logits(self._script, len(self.logits), *self._latest.shape)
        output["logits"] = torch.from_numpy(made_up[:, None]).to(self._latest.device)

    def _choose(self, chooser: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A run that settles ties among experts must not take the choice of a token for one."""
        with unmoded() if self._is_choosing else nullcontext():
            return chooser(*args, **kwargs)

    def _draw(self, weights: Any, num_samples: int, *_: Any, **__: Any) -> Any:
        """As `torch.multinomial` does, whose draws from one seed differ by device and by dtype."""
        # Token by token, so that a vocabulary with spare rows gets the same draws for the others.
        noise = np.random.RandomState(len(self.logits)).gumbel(size=tuple(weights.shape)[::-1]).T
        keys = weights.log() + torch.from_numpy(noise.astype("float32")).to(weights.device)
        return torch.topk(keys, num_samples).indices
