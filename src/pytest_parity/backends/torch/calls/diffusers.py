"""How diffusers' models and pipelines are called."""

from __future__ import annotations

import inspect
from typing import Any

from ....core import deployed
from ....core.settings import flattened
from ...conventions import Convention, Interface, Slot, slots_of
from ...hf_folders import HfFolder, with_defaults
from ...outputs import values_in
from ...preprocessors import processor_settings
from ...shipments import Code, Shipment
from ..code import code_of
from ..configs import config
from ..hf_loader import folder_of
from .transformers import machinery_of, not_of_a_config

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

        loaders = [k for k in type(self.model).__mro__ if ".loaders." in k.__module__]
        bases = [diffusers.ModelMixin, diffusers.DiffusionPipeline, diffusers.SchedulerMixin]
        bases += [diffusers.ConfigMixin, *loaders, *machinery_of(transformers)]
        code = code_of(self.model, parts, bases, not_of_a_config)
        return code._replace(read_in_runs=(*code.read_in_runs, *_READ_BY_PIPELINES))


class DiffusersModel(_Diffusers):
    def shipment(self) -> Shipment:
        slots = self.interface().slots
        has_text = any(slot.name == "encoder_hidden_states" and slot.shape for slot in slots)
        masks = tuple(slot.name for slot in slots if has_text and slot.name in _MASKS_OF_TEXT)
        shipment = super().shipment()
        shipment = shipment._replace(spare_outputs=("latent_dist",), optional_inputs=masks)
        scales = {"latents": deployed.latents(self.model.config)}
        return shipment._replace(deployed=scales) if hasattr(self.model, "encode") else shipment

    def code(self) -> Code:
        return self._code([])

    def interface(self) -> Interface:
        own = self.model.config

        def setting(*names: str) -> Any:
            value = next(filter(None, map(own.get, names)), None)
            return value[0] if isinstance(value, (list, tuple)) else value

        side = setting("sample_size") or MAX_SIDE
        side = side if "patch_size" in own else min(side, MAX_SIDE * 2)
        sides = (side,) * (1 if "1D" in type(self.model).__name__ else 2)
        image = None, setting("in_channels"), *sides
        width = setting(
            "encoder_hid_dim", "caption_channels", "joint_attention_dim", "cross_attention_dim"
        )
        pooled = setting("pooled_projection_dim")
        classes = setting("num_class_embeds", "num_embeds_ada_norm")
        known = [
            Slot(name, "image" if len(sides) > 1 else "features", image)
            for name in ("sample", "hidden_states")
        ]
        known.append(Slot("timestep", "other", (None,), "int64", size=TIMESTEPS))
        known += [Slot("encoder_hidden_states", "features", (None, None, width))] * bool(width)
        known += [Slot("pooled_projections", "features", (None, pooled))] * bool(pooled)
        known += [Slot("class_labels", "other", (None,), "int64", size=classes)] * bool(classes)
        by_name = {slot.name: slot for slot in known}
        slots = [by_name.get(slot.name, slot) for slot in slots_of(self.model.forward)]
        slots = [s._replace(role="other", shape=()) if s.role == "mask" else s for s in slots]
        if own.get("addition_embed_type") == "text_time":
            times = _TIME_IDS * own["addition_time_embed_dim"]
            text = own["projection_class_embeddings_input_dim"] - times
            slots.append(Slot("added_cond_kwargs.text_embeds", "features", (None, text)))
            slots.append(Slot("added_cond_kwargs.time_ids", "other", (None, _TIME_IDS)))
        task = "denoising" if any(slot.name == "timestep" for slot in slots) else "autoencoding"
        return Interface(self.library, tuple(slots), task, settings=config(self.model))

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for name, value in inputs.items():
            table, dot, key = name.rpartition(".")
            (given.setdefault(table, {}) if dot else given)[key] = value
        found = values_in(self.model(**given))
        # An autoencoder's own call reads only the mean of its latents.
        if hasattr(self.model, "encode") and (wanted is None or "latent_dist" in wanted):
            latents = getattr(self.model.encode(next(iter(given.values()))), "latent_dist", None)
            found.update({} if latents is None else {"latent_dist": latents.parameters})
        return found

    def saving(self) -> tuple[str, dict[str, Any]]:
        return "diffusion_pytorch_model.safetensors", {}

    def save(self, folder: str) -> bool:
        self.model.save_config(folder)
        return True


class DiffusersPipeline(_Diffusers):
    """A few steps of the whole, so that the scheduler and the glue are compared too."""

    def shipment(self) -> Shipment:
        return super().shipment()._replace(parts=tuple(self._parts()))

    def code(self) -> Code:
        parts = self._parts().values()
        configured = [p for p in parts if hasattr(p, "config") or hasattr(p, "to_json_string")]
        return self._code(configured)

    def interface(self) -> Interface:
        slots = [
            Slot("prompt", "text") if slot.name == "prompt" else slot
            for slot in slots_of(self.model.__call__)
        ]
        labels = Slot("class_labels", "other", (None,), "int64", size=2)
        slots = [labels if s.name == labels.name and s.required else s for s in slots]
        configs = {name: getattr(part, "config", None) for name, part in self._parts().items()}
        tables = {
            name: each.to_dict() if hasattr(each, "to_dict") else dict(each)
            for name, each in configs.items()
            if each is not None
        }
        for name, part in self._parts().items():
            tables.setdefault(name, {})["_class_name"] = type(part).__name__
            if hasattr(part, "to_json_string") and not hasattr(part, "config"):
                tables[name].update(processor_settings(part))
            tables[name].update(self._overridden(name, tables[name]))
        # Its own config names its parts, beside options such as `force_zeros_for_empty_prompt`.
        tables.update(
            {k: v for k, v in self.model.config.items() if k not in self.model.components}
        )
        settings = {k: v for k, v in flattened(tables).items() if _is_plain(v)}
        return Interface(self.library, tuple(slots), "pipeline", samples=True, settings=settings)

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        pipeline = self.model
        options: dict[str, Any] = {"num_inference_steps": STEPS, "output_type": "np"}
        if unet := self._parts().get("unet"):
            side = unet.config.sample_size
            if isinstance(side, int) and side > MAX_SIDE:
                options["height"] = options["width"] = MAX_SIDE * getattr(
                    pipeline, "vae_scale_factor", 1
                )
        taken = inspect.signature(pipeline.__call__).parameters
        before = getattr(pipeline, "_progress_bar_config", {})
        pipeline.set_progress_bar_config(disable=True)
        try:
            return values_in(pipeline(**{k: v for k, v in options.items() if k in taken}, **inputs))
        finally:
            pipeline.set_progress_bar_config(**before)

    def tokenizers(self) -> dict[str, Any]:
        return {name: part for name, part in self._parts().items() if "tokenizer" in name}

    def _overridden(self, part: str, loaded: dict[str, Any]) -> dict[str, Any]:
        """A pipeline may overrule its scheduler's file, which still acts when that loads alone."""
        folder = self.folder()
        file = f"{part}/scheduler_config.json"
        stored = folder.table(file) if folder and "scheduler" in part else {}
        if stored.get("_class_name") != loaded["_class_name"]:  # the user has put in another
            return {}
        alone = with_defaults(stored) or stored
        overruled = (name for name in alone if name in loaded and alone[name] != loaded[name])
        return {f"stored.{name}": alone[name] for name in overruled if not name.startswith("_")}

    def _parts(self) -> dict[str, Any]:
        return {name: part for name, part in self.model.components.items() if part is not None}


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return all(each is None or type(each) in (bool, int, float, str) for each in items)
