"""How diffusers' models and pipelines are called."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any, Callable, Mapping

from ....core import deployed
from ....core.settings import flattened
from ...conventions import Convention, Interface, Slot, slots_of
from ...hf_folders import HfFolder, with_defaults
from ...outputs import values_in
from ...processors import processor_settings
from ...shipments import Code, Shipment
from ..code import code_of
from ..configs import config
from ..hf_loader import folder_of
from .diffusers_uses import encoded_picture, encoded_text, every_step
from .transformers import machinery_of, not_of_a_config, without_mask

# The side of an image or a latent. A model of any real size takes other sizes than its own.
MAX_SIDE = 32
TIMESTEPS = 1000
# A scheduler of a higher order differs from a plain one only from its third step.
STEPS = 3
_TIME_IDS = 6
_MASKS_OF_TEXT = ("encoder_attention_mask", "encoder_hidden_states_mask")
# The pipelines read these in the configs of their models.
_READ_BY_PIPELINES = ("sample_size", "force_upcast", "_class_name")


class _Diffusers(Convention):
    library = "diffusers"

    def folder(self) -> HfFolder | None:
        return folder_of(self.model)

    def _code(self, parts: list[Any]) -> Code:
        import diffusers
        import transformers

        loaders = [base for base in type(self.model).__mro__ if ".loaders." in base.__module__]
        bases = [diffusers.ModelMixin, diffusers.DiffusionPipeline, diffusers.SchedulerMixin]
        bases += [diffusers.ConfigMixin, *loaders, *machinery_of(transformers)]
        code = code_of(self.model, parts, bases, not_of_a_config)
        return code._replace(read_in_runs=(*code.read_in_runs, *_READ_BY_PIPELINES))


class DiffusersModel(_Diffusers):
    def shipment(self) -> Shipment:
        shipment = super().shipment()._replace(spare_outputs=("latent_dist",))
        slots = self.interface().slots
        takes_text = any(slot.name == "encoder_hidden_states" and slot.shape for slot in slots)
        # No pipeline gives this class a mask of its text, so no exporter keeps one.
        is_never_masked = type(self.model).__name__ == "UNet2DConditionModel"
        if takes_text and not is_never_masked:
            masks = tuple(slot.name for slot in slots if slot.name in _MASKS_OF_TEXT)
            shipment = shipment._replace(optional_inputs=masks)
        if hasattr(self.model, "encode"):
            settings = {"latents": deployed.latents(self.model.config)}
            if _codes_in_tiles(self.model):
                settings["coding"] = deployed.coding(self.model.config)
            shipment = shipment._replace(deployed=settings)
        return shipment

    def code(self) -> Code:
        return self._code([])

    def interface(self) -> Interface:
        known = {slot.name: slot for slot in [*self._sample_slots(), *self._condition_slots()]}
        slots = [known.get(slot.name, slot) for slot in slots_of(self.model.forward)]
        slots = [*map(without_mask, slots), *self._added_slots()]
        task = "denoising" if any(slot.name == "timestep" for slot in slots) else "autoencoding"
        return Interface(self.library, tuple(slots), task, settings=config(self.model))

    def _size(self, *names: str) -> Any:
        """The first of these settings that it has. Of one with several values, the first."""
        value = next(filter(None, map(self.model.config.get, names)), None)
        return value[0] if isinstance(value, (list, tuple)) else value

    def _sample_slots(self) -> list[Slot]:
        """The main input, which a UNet calls `sample` and a transformer `hidden_states`."""
        side = self._size("sample_size") or MAX_SIDE
        if "patch_size" not in self.model.config:  # a model of patches keeps its own size
            side = min(side, MAX_SIDE * 2)
        channels = self._size("in_channels")
        if "1D" in type(self.model).__name__:
            sample = Slot("sample", "features", (None, channels, side))
        else:
            sample = Slot("sample", "image", (None, channels, side, side))
        return [sample, sample._replace(name="hidden_states")]

    def _condition_slots(self) -> list[Slot]:
        slots = [Slot("timestep", "other", (None,), "int64", size=TIMESTEPS)]
        text_width = self._size(
            "encoder_hid_dim", "caption_channels", "joint_attention_dim", "cross_attention_dim"
        )
        if text_width:
            slots.append(Slot("encoder_hidden_states", "features", (None, None, text_width)))
        pooled_width = self._size("pooled_projection_dim")
        if pooled_width:
            slots.append(Slot("pooled_projections", "features", (None, pooled_width)))
        classes = self._size("num_class_embeds", "num_embeds_ada_norm")
        if classes:
            slots.append(Slot("class_labels", "other", (None,), "int64", size=classes))
        return slots

    def _added_slots(self) -> list[Slot]:
        """SDXL's UNet takes two more inputs, inside a dict."""
        settings = self.model.config
        if settings.get("addition_embed_type") != "text_time":
            return []
        time_width = _TIME_IDS * settings["addition_time_embed_dim"]
        text_width = settings["projection_class_embeddings_input_dim"] - time_width
        return [
            Slot("added_cond_kwargs.text_embeds", "features", (None, text_width)),
            Slot("added_cond_kwargs.time_ids", "other", (None, _TIME_IDS)),
        ]

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        for name, value in inputs.items():
            table, dot, key = name.rpartition(".")
            if dot:
                arguments.setdefault(table, {})[key] = value
            else:
                arguments[key] = value
        outputs = values_in(self.model(**arguments))
        # An autoencoder's own call reads only the mean of its latents.
        if hasattr(self.model, "encode") and (wanted is None or "latent_dist" in wanted):
            encoded = self.model.encode(next(iter(arguments.values())))
            latents = getattr(encoded, "latent_dist", None)
            if latents is not None:
                outputs["latent_dist"] = latents.parameters
        return outputs

    def saving(self) -> tuple[str, dict[str, Any]]:
        return "diffusion_pytorch_model.safetensors", {}

    def save(self, folder: str) -> bool:
        self.model.save_config(folder)
        return True


class DiffusersPipeline(_Diffusers):
    """A few steps of the whole, so that the scheduler and the glue are compared too."""

    def shipment(self) -> Shipment:
        parts = self._parts()
        settings = {
            f"coding of {name}": deployed.coding(part.config, prefix=f"{name}.")
            for name, part in parts.items()
            if _codes_in_tiles(part)
        }
        return super().shipment()._replace(parts=tuple(parts), deployed=settings)

    def uses(self) -> dict[str, Callable[..., dict[str, Any]]]:
        """Its parts alone, as other pipelines and loops use them. A few steps show only so much."""
        parts, uses = self._parts(), {}
        for name, part in parts.items():
            tokenizer = parts.get(name.replace("text_encoder", "tokenizer"))
            if hasattr(part, "set_timesteps"):
                uses[name] = partial(every_step, part, {})
                stored = self._stored_otherwise(name, part.config)
                uses[f"{name}, loaded alone"] = partial(every_step, part, stored)
            elif "text_encoder" in name and tokenizer is not None:
                uses[name] = partial(encoded_text, part, tokenizer)
            elif hasattr(part, "encode") and hasattr(part, "config"):
                uses[f"{name}.encode"] = partial(encoded_picture, part)
        return dict(uses)

    def code(self) -> Code:
        return self._code([part for part in self._parts().values() if _has_settings(part)])

    def interface(self) -> Interface:
        slots = tuple(map(_as_pipeline_input, slots_of(self.model.__call__)))
        return Interface(self.library, slots, "pipeline", samples=True, settings=self._settings())

    def _settings(self) -> dict[str, Any]:
        parts = self._parts()
        # The parts that have a config come first.
        names = sorted(parts, key=lambda name: getattr(parts[name], "config", None) is None)
        tables = {name: self._settings_of(name, parts[name]) for name in names}
        # Its own config names its parts, beside options such as `force_zeros_for_empty_prompt`.
        components = self.model.components
        for name, value in self.model.config.items():
            if name not in components:
                tables[name] = value
        return {name: value for name, value in flattened(tables).items() if _is_plain(value)}

    def _settings_of(self, name: str, part: Any) -> dict[str, Any]:
        settings = _as_dict(getattr(part, "config", None))
        settings["_class_name"] = type(part).__name__
        if hasattr(part, "to_json_string") and not hasattr(part, "config"):
            settings.update(processor_settings(part))
        for field, value in self._stored_otherwise(name, settings).items():
            settings[f"stored.{field}"] = value
        return settings

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        pipeline = self.model
        taken = inspect.signature(pipeline.__call__).parameters
        options = {name: value for name, value in self._for_a_short_run().items() if name in taken}
        progress_bar = getattr(pipeline, "_progress_bar_config", {})
        pipeline.set_progress_bar_config(disable=True)
        try:
            return values_in(pipeline(**options, **inputs))
        finally:
            pipeline.set_progress_bar_config(**progress_bar)

    def _for_a_short_run(self) -> dict[str, Any]:
        options: dict[str, Any] = {"num_inference_steps": STEPS, "output_type": "np"}
        unet = self._parts().get("unet")
        side = unet.config.sample_size if unet else None
        if isinstance(side, int) and side > MAX_SIDE:
            pixels = MAX_SIDE * getattr(self.model, "vae_scale_factor", 1)
            options.update(height=pixels, width=pixels)
        return options

    def tokenizers(self) -> dict[str, Any]:
        return {name: part for name, part in self._parts().items() if "tokenizer" in name}

    def _stored_otherwise(self, part: str, loaded: Mapping[str, Any]) -> dict[str, Any]:
        """A pipeline may overrule its scheduler's file, which still acts when that loads alone."""
        folder = self.folder()
        if folder is None or "scheduler" not in part:
            return {}
        stored = folder.table(f"{part}/scheduler_config.json")
        if stored.get("_class_name") != type(self._parts()[part]).__name__:
            return {}  # the user has put in another
        overruled = {}
        for name, value in (with_defaults(stored) or stored).items():
            if name in loaded and value != loaded[name] and not name.startswith("_"):
                overruled[name] = value
        return overruled

    def _parts(self) -> dict[str, Any]:
        return {name: part for name, part in self.model.components.items() if part is not None}


def _codes_in_tiles(part: Any) -> bool:
    return hasattr(part, "encode") and hasattr(part, "enable_tiling")


def _has_settings(part: Any) -> bool:
    """A model, a scheduler or a processor. A tokenizer is compared on texts instead."""
    return hasattr(part, "config") or hasattr(part, "to_json_string")


def _as_pipeline_input(slot: Slot) -> Slot:
    if slot.name == "prompt":
        return Slot("prompt", "text")
    if slot.name == "class_labels" and slot.required:
        return Slot("class_labels", "other", (None,), "int64", size=2)
    return slot


def _as_dict(config: Any) -> dict[str, Any]:
    """A copy of a config of transformers' or of diffusers'. Empty for None."""
    if config is None:
        return {}
    return dict(config.to_dict() if hasattr(config, "to_dict") else config)


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return all(item is None or type(item) in (bool, int, float, str) for item in items)
