"""A module that stands around a model and takes its inputs, as torch.compile's and PEFT's do."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from ...conventions import Convention, Interface
from ...hf_folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterFolder, HfFolder
from ...introspection import patched
from ...shipments import Code, Shipment
from ..peft_merging import merged_copy


def mixed_in(kind: type[Convention], convention: Convention, **attributes: Any) -> Convention:
    """The model's own convention, whichever that is, with the changes that `kind` makes."""
    if isinstance(convention, kind):  # one wrapper around another: the outer one is called
        vars(convention).update(attributes)
        return convention
    bases: tuple[Any, ...] = kind, type(convention)
    mixed: Convention = object.__new__(_subclass_of(bases))
    vars(mixed).update(vars(convention), **attributes)
    return mixed


@lru_cache(maxsize=None)
def _subclass_of(bases: tuple[Any, ...]) -> Any:
    return type(bases[0].__name__, bases, {})


def seen_from(outer: Any, inner: Any, shipment: Shipment) -> Shipment:
    """With the inner model's weights under the names that they have in the outer one."""
    path = next(path for path, module in outer.named_modules() if module is inner)
    return shipment._replace(
        spare_weights=tuple(f"{path}.{glob}" for glob in shipment.spare_weights),
        computed_weights=tuple(f"{path}.{name}" for name in shipment.computed_weights),
    )


class _CalledThrough:
    """It has the attributes of the model, but a call of it goes through the wrapper."""

    def __init__(self, model: Any, wrapper: Any) -> None:
        self._model, self._wrapper = model, wrapper

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)


class Wrapped(Convention):
    """The model says what it takes and what it ships. What is run is the wrapper."""

    wrapper: Any

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        with patched(self, "model", _CalledThrough(self.model, self.wrapper)):
            return super().outputs(inputs, wanted)

    def step(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        with patched(self, "model", _CalledThrough(self.model, self.wrapper)):
            return super().step(inputs, name, state)

    def shipment(self) -> Shipment:
        return seen_from(self.wrapper, self.model, super().shipment())


class Compiled(Convention):
    def code(self) -> Code:
        """A compiler makes other kernels of the same code, so that vouches for nothing."""
        code = super().code()
        return code._replace(kernels=f"{code.kernels}, compiled")

    def as_compared(self) -> Any:
        return None  # a model that was made from it would not be the compiled one


class Adapted(Convention):
    """Of a model with an adapter of PEFT's, which may have been merged into it."""

    def folder(self) -> HfFolder | None:
        folder = super().folder()
        return folder if isinstance(folder, AdapterFolder) else AdapterFolder("", {}, folder)

    def shipment(self) -> Shipment:
        shipment = super().shipment()
        settings = dict(shipment.deployed)
        # An adapter has no place for the names of a new head's labels.
        if settings.get("labels", {}).get("id2label.0") == "LABEL_0":
            del settings["labels"]
        loaded = *shipment.parts, ADAPTER_CONFIG, *ADAPTER_WEIGHTS
        return shipment._replace(deployed=settings, parts=loaded)


class Unmerged(Convention):
    """Of a `PeftModel`."""

    peft_model: Any

    def interface(self) -> Interface:
        interface = super().interface()
        # Learnt tokens are put before each call's own, so a cache cannot be stepped from outside.
        if self.peft_model.active_peft_config.is_prompt_learning:
            return interface._replace(decodes=False)
        return interface

    def shipment(self) -> Shipment:
        shipment = super().shipment()
        # PEFT keeps the untrained module beside each that it trains in full.
        return shipment._replace(spare_weights=(*shipment.spare_weights, "*.original_module"))

    def as_compared(self) -> Any:
        return merged_copy(self.peft_model)
