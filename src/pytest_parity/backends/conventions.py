"""How a library's models are called, so that two can be compared with no code of the user's.

The functions at the end run in the model's own interpreter.
"""

from __future__ import annotations

import inspect
import platform
import sys
from contextlib import suppress
from typing import Any, Callable, Dict, Mapping, NamedTuple, Tuple

import numpy as np

from .. import backends
from ..core.roles import Role, role_of
from ..core.tensors import Array, Tensor, kind_of
from ..errors import UsageError
from .hf_folders import PROCESSOR_FILES, HfFolder
from .local import held_by
from .outputs import values_in
from .preprocessors import tokenizer_settings
from .processors import changed, processed, processor_settings, program_of
from .prompter import Prompter
from .protocol import Adapter
from .shipments import Code, Loading, Shipment
from .spread_text import SpreadText

# Inputs that a graph needs, but that follow from its tokens.
IMPLIED: tuple[Role, ...] = ("mask", "types", "positions")


class Slot(NamedTuple):
    """An input that a model takes."""

    name: str
    role: Role
    shape: tuple[int | None, ...] = ()  # None for a size that is free; empty if nothing is known
    dtype: str = "float32"
    required: bool = True
    size: int = 0  # integers lie below it, if it is known


class Interface(NamedTuple):
    library: str
    slots: tuple[Slot, ...]
    task: str = ""  # such as "masked LM"; empty where the model does not say
    ids: Mapping[str, int] = {}  # of "pad", "bos", "eos" and a decoder's "start"
    longest: int = 0  # of its tokens, if that is limited
    decodes: bool = False
    samples: bool = False
    rigid: bool = False  # it refuses other sizes than its slots state
    settings: Mapping[str, Any] = {}
    spare: tuple[str, ...] = ()  # outputs that it gives only in case the other side has them


class TensorRoute(NamedTuple):
    """From a tensor of one side to the name and layout that both share, or back."""

    name: str
    axes: tuple[int, ...] = ()  # their new order
    dropped: tuple[int, ...] = ()  # axes of size 1, taken out first


TensorRoutes = Dict[str, Tuple[Any, ...]]


class Convention:
    """This one goes by the signature and the first layer. A backend's own knows more."""

    library = ""

    def __init__(self, adapter: Adapter, model: Any) -> None:
        self.adapter, self.model = adapter, model

    def interface(self) -> Interface:
        function = getattr(self.model, "forward", None) or getattr(self.model, "call", self.model)
        slots = slots_of(function)
        if slots and slots[0].role != "target":
            slots[0] = self._first(slots[0])
        return Interface(self.library or self.adapter.name, tuple(slots))

    def _first(self, slot: Slot) -> Slot:
        """What the first layer with weights takes is likely what the model does."""
        layer = next((layer for layer in self.adapter.layers(self.model) if layer.weights), None)
        if layer is None:
            return slot
        shape = layer.weights[0].shape
        if layer.kind == "embedding":
            return Slot(slot.name, "tokens", (None, None), "int64", size=shape[0])
        if layer.kind == "conv" and "in_channels" in layer.settings:
            free = (None,) * (len(shape) - 2)
            role: Role = "image" if len(free) > 1 else "features"
            return Slot(slot.name, role, (None, layer.settings["in_channels"], *free))
        width = layer.settings.get("in_features") or layer.settings.get("input_size")
        if not width:
            return slot
        steps = () if layer.kind == "dense" else (None,)
        return Slot(slot.name, "features", (None, *steps, width))

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        """By name, the main one first. Those that are not `wanted` may be left out."""
        return values_in(self.model(*list(inputs.values())[:1], **dict(list(inputs.items())[1:])))

    def step(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        """The logits after all the tokens in `inputs[name]`. `state` is kept between steps."""
        return next(iter(self.outputs(inputs, None).values()))[:, -1]

    def as_compared(self) -> Any:
        """Another model that is shown to compute the same, and is better to compare. Or None."""
        return None

    def spread_text(self) -> SpreadText | None:
        """A way to run a decoder on a few tokens that stand far apart, if its library has one."""
        return None

    def uses(self) -> dict[str, Callable[..., dict[str, Any]]]:
        """What else its library does with it, by name. Each is a function of the inputs."""
        return {}

    def kernels(self) -> dict[str, str]:
        """Those that its library chose or was told to use, by the option that chooses each."""
        return {}

    def encoder(self) -> Any:
        """That part of it as a model, if it has an encoder and a decoder."""

    def other_ways(self) -> dict[str, Any]:
        """The same model from other files of its folder, by those. None for one that is equal."""
        return {}

    def retied(self) -> set[str]:
        """The weights that its library ties again on loading, and so does not save."""
        return set()

    def save(self, folder: str) -> bool:
        """Write what its library loads. True if that is still to be given a model.safetensors."""
        return True

    def saving(self) -> tuple[str, dict[str, Any]]:
        """The name of its file of weights, and the tensors in that which are not the model's own.

        One that is only renamed is given by the name that it has in the model.
        """
        return "model.safetensors", {}

    def folder(self) -> HfFolder | None:
        """Where its tokenizer, its processor and its other files lie."""
        return None

    def shipment(self) -> Shipment:
        folder = self.folder()
        if folder is None:
            return Shipment()
        return Shipment(folder.pooling(), address=folder.address, on_disk=folder.on_disk)

    def code(self) -> Code:
        return self.adapter.code(_network(self.model))

    def tokenizers(self) -> dict[str, Any]:
        folder = self.folder()
        tokenizer = folder.tokenizer() if folder else None
        return {} if tokenizer is None else {"tokenizer": tokenizer}

    def stored_tokenizer(self) -> Any:
        """Just as its file describes it, where its library may build another from that."""
        folder = self.folder()
        with suppress(UsageError):
            return folder and folder.loaded("PreTrainedTokenizerFast", ("tokenizer.json",))
        return None

    def processor(self, role: Role) -> Any:
        """The one that makes such an input of pictures or of speech. None if it has none."""
        folder = self.folder()
        return folder.processor(for_images=role == "image") if folder else None

    def joint_processor(self) -> Any:
        """The one that joins those to a tokenizer. None if it has none that loads."""
        folder = self.folder()
        with suppress(UsageError):  # its files are then compared as they are
            joint = folder.loaded("AutoProcessor", PROCESSOR_FILES) if folder else None
            return joint if hasattr(joint, "tokenizer") else None
        return None

    def tower_inputs(self) -> dict[str, Any] | None:
        """Text with a picture or a sound for each tower, made from its config alone."""
        return None


def slots_of(function: Any) -> list[Slot]:
    """A function's parameters. Only a telling name gives one a role and a shape."""
    slots = []
    for name, each in inspect.signature(function).parameters.items():
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            role = role_of(name, "int64", (None, None))
            plain = name in ("attention_mask", "token_type_ids")
            shape: Any = (None, None) if plain else ()
            required = each.default is each.empty
            slots.append(Slot(name, role if plain else "other", shape, "int64", required))
    return slots


def implied(slots: tuple[Slot, ...], inputs: dict[str, Any], seen: int = 0) -> dict[str, Any]:
    """The inputs in a graph's own dtypes, with those that it needs and the other side lacks.

    `seen` tokens come before these, in a cache.
    """
    first = next(iter(inputs.values()))
    rows, length = first.shape[0], first.shape[1] if len(first.shape) > 1 else 1
    made = {
        "mask": np.ones((rows, seen + length)),
        "types": np.zeros((rows, length)),
        "positions": np.tile(np.arange(seen, seen + length), (rows, 1)),
    }
    given = {}
    for slot in slots:
        value = inputs.get(slot.name, made.get(slot.role))
        if value is not None and kind_of(slot.dtype) != kind_of(backends.export(value).dtype):
            value = backends.export(value).values().astype(slot.dtype)
        given.update({} if value is None else {slot.name: value})
    return given


def _of(model: Any) -> Convention:
    adapter = backends.of_model(model) or backends.of_model(held_by(model))
    if adapter is None:
        raise UsageError(f"a {type(model).__name__} is not a model of a supported framework")
    return adapter.convention(model) or Convention(adapter, model)


def _network(model: Any) -> Any:
    return model if backends.of_model(model) else held_by(model)


def _moved(value: Any, route: tuple[Any, ...]) -> Any:
    _, axes, dropped = route
    if dropped:
        value = value[tuple(0 if n in dropped else slice(None) for n in range(len(value.shape)))]
    adapter = backends.of_tensor(value)
    return adapter.transposed(value, tuple(axes)) if axes and adapter else value


def _as_it_takes(inputs: dict[str, Any], takes: TensorRoutes) -> dict[str, Any]:
    return {slot: _moved(inputs[route[0]], route) for slot, route in takes.items()}


def as_compared(model: Any) -> Any:
    """Only for a model in this interpreter. One that a spec names has been loaded so."""
    other = _of(model).as_compared() if backends.of_model(model) else None
    return model if other is None else other


def describe(model: Any) -> Interface:
    return _of(model).interface()


def encoder(model: Any) -> Any:
    return _of(model).encoder()


def other_ways(model: Any) -> dict[str, Any]:
    return _of(model).other_ways()


def tokenizers(model: Any) -> dict[str, Any]:
    return _of(model).tokenizers()


def shipment(model: Any) -> Shipment:
    return _of(model).shipment()


def loading(model: Any) -> Loading:
    return _of(model).adapter.loading(_network(model))


def loose_tensors(model: Any) -> dict[str, Tensor]:
    return _of(model).adapter.loose_tensors(_network(model))


def code(model: Any) -> Code:
    try:
        return _of(model).code()
    except Exception:  # it looks into other people's objects. Unknown code vouches for nothing
        return Code()


def file_beside(model: Any, name: str) -> str | None:
    folder = _of(model).folder()
    return folder.file(name) if folder else None


def preprocessor_settings(model: Any, role: Role) -> dict[str, dict[str, Any]]:
    """Of the processor for such inputs, and of the one that joins it to a tokenizer."""
    convention = _of(model)
    processor = convention.processor(role)
    if processor is None:
        return {}
    held = {_holder(role, processor): processor, "processor": convention.joint_processor()}
    return {name: processor_settings(part) for name, part in held.items() if part is not None}


def _holder(role: Role, processor: Any) -> str:
    """Another library's settings go by another name, so that only the runs compare the two."""
    usual = "image_processor" if role == "image" else "feature_extractor"
    return str(getattr(processor, "settings_name", usual))


def processor_program(model: Any) -> str:
    convention = _of(model)
    parts = {}
    for role in ("image", "waveform"):
        with suppress(UsageError):  # a folder may have only one of them
            processor = convention.processor(role)
            parts[_holder(role, processor)] = processor
    return program_of(parts)


def prompter(model: Any) -> Prompter | None:
    joint = _of(model).joint_processor()
    return None if joint is None else Prompter(joint)


def tower_inputs(model: Any) -> dict[str, Any] | None:
    return _of(model).tower_inputs()


def settings_of_tokenizer(tokenizer: Any) -> dict[str, Any]:
    """Empty unless it is one of transformers'."""
    return tokenizer_settings(tokenizer) if hasattr(tokenizer, "save_pretrained") else {}


def weights_read(
    model: Any, inputs: dict[str, Any], takes: TensorRoutes, gives: TensorRoutes
) -> list[str]:
    with _of(model).adapter.noting_weights(_network(model)) as read:
        call(model, inputs, takes, gives)
    return sorted(read)


def libraries(model: Any) -> list[str]:
    """Those that define the model and what it inherits, and those of its framework."""
    homes = [kind.__module__.partition(".")[0] for kind in type(model).__mro__[:-1]]
    names = dict.fromkeys([*homes, *_of(model).adapter.backend.libraries])
    return [name for name in names if name in sys.modules and name != "pytest_parity"]


def versions(model: Any) -> list[str]:
    """Of its libraries, and of Python."""
    found = {name: getattr(sys.modules[name], "__version__", None) for name in libraries(model)}
    stated = (f"{name} {version}" for name, version in found.items() if version)
    return [*stated, f"Python {platform.python_version()}"]


def kernels(model: Any) -> dict[str, str]:
    return _of(model).kernels()


def stored_tokenizer(model: Any) -> Any:
    return _of(model).stored_tokenizer()


def spread_cost(model: Any) -> int | None:
    spread = _of(model).spread_text()
    return spread.bytes_per_position if spread else None


def spread_logits(model: Any, tokens: Any, positions: Any) -> Any:
    spread = _of(model).spread_text()
    assert spread is not None
    arrays = (backends.export(given).values().astype(np.int64) for given in (tokens, positions))
    return spread.logits(*arrays)


def saved_names(model: Any, every: bool = True) -> dict[str, str]:
    convention = _of(model)
    names = convention.adapter.saved_names(model)
    kept = {
        name: first for name, first in names.items() if every or name not in convention.retied()
    }
    return kept if set(kept.values()) == set(names.values()) else names


def saving(model: Any) -> tuple[str, dict[str, Any]]:
    return _of(model).saving()


def save(model: Any, folder: str) -> bool:
    return _of(model).save(folder)


def preprocess(model: Any, role: Role, samples: list[Any]) -> dict[str, Array]:
    """Pictures or speech as the model's own processor gives them. Empty if it has none."""
    made = process(model, role, samples, {}, {})
    return {name: value for name, value in made.items() if backends.is_tensor(value)}


def process(
    model: Any, role: Role, samples: list[Any], options: dict[str, Any], changes: dict[str, Any]
) -> dict[str, Any]:
    """With `options` for the call, and `changes` to the processor's settings."""
    processor = _of(model).processor(role)
    if processor is None:
        return {}
    arrays = [backends.export(sample).values() for sample in samples]
    return processed(changed(processor, _holder(role, processor), changes), arrays, options)


def call(
    model: Any, inputs: dict[str, Any], takes: TensorRoutes, gives: TensorRoutes | None
) -> Any:
    """With no `gives`, every output under its own name."""
    given = _as_it_takes(inputs, takes)
    if gives is None:
        return _of(model).outputs(given, None)
    return routed(_of(model).outputs(given, {route[0] for route in gives.values()}), gives)


def uses(model: Any) -> list[str]:
    return list(_of(model).uses())


def use(model: Any, name: str, inputs: dict[str, Any], takes: TensorRoutes, *more: Any) -> Any:
    given = _as_it_takes(inputs, takes)
    return _of(model).uses()[name](given, *more)


def routed(outputs: Mapping[str, Any], gives: TensorRoutes) -> Any:
    """Under the names and in the layouts that both sides share. A single one has no name."""
    shared = {name: _moved(outputs[route[0]], route) for name, route in gives.items()}
    return shared if len(shared) > 1 else next(iter(shared.values()))


def step(model: Any, inputs: dict[str, Any], takes: TensorRoutes, name: str, state: Any) -> Any:
    convention = _of(model)
    precision = convention.adapter.precision(model)

    def own(value: Any) -> Any:
        tensor: Tensor = backends.export(value)
        cast = tensor.astype(precision) if precision and "float" in tensor.dtype else tensor
        return convention.adapter.adopt(cast, model)

    given = {slot: _moved(own(inputs[r[0]]), r) for slot, r in takes.items() if r[0] in inputs}
    return convention.step(given, next(s for s, r in takes.items() if r[0] == name), state)
