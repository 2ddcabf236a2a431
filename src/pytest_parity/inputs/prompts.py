"""Inputs for a model that takes pictures or speech beside its text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from ..backends import conventions
from ..backends.prompter import WAYS, Chat
from ..core.tensors import kind_of
from ..core.trees import leaves
from ..sides.recordings.scopes import Unavailable
from . import chats
from .declared import Models
from .making import make_inputs
from .shipped import ShippedModel

_NAMES_OF = {
    "image": re.compile(r"pixel|image|patches"),
    "audio": re.compile(r"audio|input_features|input_values"),
}
# Pictures of more elements are made smaller, if the processor and the model let them. One tile of
# 512 by 512 has fewer, and takes a tower seconds on a CPU.
LARGE = 1 << 20
MAX_HALVINGS = 4


class Prompt(NamedTuple):
    inputs: dict[str, Any]
    origin: str


class Occasion(NamedTuple):
    """One way in which a model is used. Its name is stored data."""

    name: str
    words: str
    medium: str
    # Each is a batch and its description. The first that the model takes stands for the occasion.
    batches: tuple[Callable[[], tuple[list[Chat], str]], ...]
    is_first: bool = False  # it is tried whatever the budget
    is_tiled: bool = False  # only of use if the picture gives more than the smallest does


OCCASIONS = (
    Occasion("picture", "a picture", "image", (chats.one_picture,), is_first=True),
    Occasion("speech", "speech", "audio", (chats.one_sound,), is_first=True),
    Occasion(
        "pictures", "a batch of pictures", "image", (chats.several_pictures, chats.a_picture_each)
    ),
    Occasion("tiles", "a large picture", "image", (chats.wide_picture,), is_tiled=True),
    Occasion("sounds", "a batch of speech", "audio", (chats.several_sounds, chats.a_sound_each)),
)


def media_of(model: ShippedModel) -> list[str]:
    """Of "image" and "audio", those that it may take, by the names of its inputs."""
    names = [slot.name for slot in model.interface.slots]
    return [medium for medium, words in _NAMES_OF.items() if any(map(words.search, names))]


def prompts_for(
    occasion: Occasion, models: Models, padding_side: str | None = None
) -> Iterator[Prompt]:
    """The most faithful and the cheapest first. The reference may refuse any of them."""
    for inputs, origin in _made(occasion, models, padding_side):
        taken = _for_both(inputs, models)
        if taken is not None and _has_floats(taken):
            yield Prompt(_with_the_required(taken, models), origin)


def _made(occasion: Occasion, models: Models, padding_side: str | None) -> Iterator[Prompt]:
    maker = next((model for model in models if _can_prompt(model, occasion.medium)), None)
    if maker is not None:
        # A graph is often made for one size of picture.
        may_shrink = occasion.medium == "image" and not models[1].interface.rigid
        for batch in occasion.batches:
            rows, description = batch()
            origin = f"from {description} through the {maker.label}'s processor"
            for way in WAYS:
                encoder = _Encoder(rows, way, padding_side)
                sizes = encoder.at_each_size(maker.prompter, may_shrink)
                if occasion.is_tiled:
                    sizes = _tiled(sizes, _Encoder(chats.one_picture()[0], way, None), maker)
                yield from (Prompt(inputs, origin) for inputs in sizes)
    if occasion.is_first:
        reference = models[0]
        inputs = reference.function(conventions.tower_inputs)(reference.model)
        if inputs and any(map(_NAMES_OF[occasion.medium].search, inputs)):
            yield Prompt(as_numpy(inputs), "from what the reference's config declares")


def _can_prompt(model: ShippedModel, medium: str) -> bool:
    return model.prompter is not None and medium in model.prompter.media()


class _Encoder(NamedTuple):
    rows: list[Chat]
    way: str
    padding_side: str | None

    def at_each_size(self, prompter: Any, may_shrink: bool) -> list[dict[str, Any]]:
        """The smallest first. Empty if the processor refuses these chats."""
        sizes: list[dict[str, Any]] = []
        try:
            sizes.append(self._encoded(prompter))
            while may_shrink and len(sizes) <= MAX_HALVINGS and _elements(sizes[0]) > LARGE:
                prompter = prompter.halved()
                smaller = self._encoded(prompter)
                if _elements(smaller) >= _elements(sizes[0]):
                    break
                sizes.insert(0, smaller)
        except Unavailable:
            raise
        except Exception:  # each processor refuses in its own way
            pass
        return sizes

    def _encoded(self, prompter: Any) -> dict[str, Any]:
        return as_numpy(prompter.encode(self.rows, self.way, self.padding_side))


def _tiled(
    sizes: list[dict[str, Any]], plain: _Encoder, maker: ShippedModel
) -> list[dict[str, Any]]:
    """Those whose shapes the first picture did not have."""
    first = plain.at_each_size(maker.prompter, may_shrink=True)[:1]
    known = [_shapes_of_floats(inputs) for inputs in first]
    return [inputs for inputs in sizes if _shapes_of_floats(inputs) not in known]


def as_numpy(inputs: Any) -> dict[str, Any]:
    return {
        name: backends.export(value).values() if backends.is_tensor(value) else value
        for name, value in dict(inputs).items()
    }


def _shapes_of_floats(inputs: dict[str, Any]) -> list[tuple[int, ...]]:
    tensors = (
        backends.export(leaf) for leaf in leaves(inputs).values() if backends.is_tensor(leaf)
    )
    return [tensor.shape for tensor in tensors if kind_of(tensor.dtype) == "float"]


def _has_floats(inputs: dict[str, Any]) -> bool:
    return bool(_shapes_of_floats(inputs))


def _elements(inputs: dict[str, Any]) -> int:
    return sum(int(np.prod(shape)) for shape in _shapes_of_floats(inputs))


def _for_both(inputs: dict[str, Any], models: Models) -> dict[str, Any] | None:
    """Those that the reference takes. None if the candidate lacks one that says something."""
    reference, candidate = models
    taken = {}
    for name, value in inputs.items():
        if not reference.has_input(name):  # a processor may serve several classes of model
            continue
        if candidate.has_input(name):
            taken[name] = value
        elif not _is_neutral(name, value):
            return None
    return taken


def _is_neutral(name: str, value: Any) -> bool:
    """A mask that hides nothing, or a single segment."""
    if not isinstance(value, np.ndarray):
        return False
    return bool(value.all() if "mask" in name else "type" in name and not value.any())


def _with_the_required(inputs: dict[str, Any], models: Models) -> dict[str, Any]:
    """A processor gives no tokens for the decoder of a model that also has an encoder."""
    slots = models[0].interface.slots
    lacking = [slot for slot in slots if slot.role == "target" and slot.name not in inputs]
    if not lacking:
        return inputs
    rows = len(next(iter(inputs.values())))
    slots_in_rows = [slot._replace(shape=(rows, *slot.shape[1:])) for slot in lacking]
    return inputs | make_inputs(models, slots_in_rows, None, declared_sizes=False)[0]
