"""How timm's models are called, and what their `pretrained_cfg` says of their pictures."""

from __future__ import annotations

import json
from typing import Any

import torch

from ....core import deployed
from ....core.roles import Role
from ...conventions import Convention, Interface, Slot
from ...hf_folders import HfFolder
from ...outputs import values_in
from ...shipments import Shipment
from ..hf_loader import folder_of

# timm's own validation takes these in the place of `input_size` and `crop_pct`, if it is asked to.
_FOR_TESTING = ("test_input_size", "test_crop_pct")
_GREY, _COLOUR = 1, 3  # channels


def is_timm_model(model: Any) -> bool:
    """They have no base class, but timm leaves this table on each that it builds."""
    return isinstance(vars(model).get("pretrained_cfg"), dict)


class Timm(Convention):
    library = "timm"

    def interface(self) -> Interface:
        image = Slot("pixel_values", "image", (None, *self._input_size()))
        if not getattr(self.model, "num_classes", 0):
            return Interface(self.library, (image,))
        # A config of timm's names no class, so transformers is told which has this head.
        settings = {"architectures": ["TimmWrapperForImageClassification"]}
        return Interface(self.library, (image,), "image classification", settings=settings)

    def _input_size(self) -> tuple[int, ...]:
        """A model that was built for other sizes than its weights' keeps their `pretrained_cfg`."""
        stated = self.model.pretrained_cfg
        channels, *sides = stated.get("input_size") or (3, 224, 224)
        built_for = getattr(getattr(self.model, "patch_embed", None), "img_size", None)
        if built_for and stated.get("fixed_input_size"):
            sides = built_for
        return getattr(self.model, "in_chans", channels), *sides

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        outputs = values_in(self.model(inputs["pixel_values"]))
        if list(outputs) != [""]:  # the maps of a backbone
            return outputs
        # Under the names that transformers' wrapper gives them.
        name = "logits" if getattr(self.model, "num_classes", 0) else "pooler_output"
        return {name: outputs[""]}

    def folder(self) -> HfFolder | None:
        return folder_of(self.model)

    def shipment(self) -> Shipment:
        shipment = super().shipment()
        # Its config does the work of a processor's file, so no such file is missing beside it.
        return shipment._replace(deployed=self._labels(), parts=("preprocessor_config.json",))

    def _labels(self) -> deployed.Deployed:
        """Most models name none, and only between two of timm's does that show them to be lost."""
        stated = self.model.pretrained_cfg
        names = stated.get("label_names") or {}
        by_number = names if isinstance(names, dict) else dict(enumerate(names))
        descriptions = stated.get("label_descriptions") or {}
        of_timm = {f"label_descriptions.{name}": text for name, text in descriptions.items()}
        of_timm["label_names"] = len(by_number)
        if not by_number:
            return {"timm": of_timm}
        return {"timm": of_timm, "labels": deployed.labels({"id2label": by_number})}

    def processor(self, role: Role) -> TimmTransform | None:
        from timm.data import resolve_data_config

        settings = resolve_data_config({"input_size": self._input_size()}, model=self.model)
        channels = settings["input_size"][0]
        if role != "image" or channels not in (_GREY, _COLOUR) or len(settings["mean"]) > channels:
            return None
        for_testing = {name: self.model.pretrained_cfg.get(name) for name in _FOR_TESTING}
        return TimmTransform({**settings, **for_testing})


class TimmTransform:
    """timm's preprocessing for inference, with the methods of a processor of transformers'."""

    settings_name = "pretrained_cfg"  # none of its fields is one of an `image_processor`

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> TimmTransform:
        return cls(settings)

    def to_json_string(self) -> str:
        return json.dumps(self.settings)

    def __call__(self, pictures: list[Any], **options: Any) -> dict[str, Any]:
        from timm.data import create_transform

        settings = {name: v for name, v in self.settings.items() if name not in _FOR_TESTING}
        transform = create_transform(**settings)
        if settings["input_size"][0] == _GREY:  # the transform itself converts no picture
            pictures = [picture.convert("L") for picture in pictures]
        return {"pixel_values": torch.stack([transform(picture) for picture in pictures])}
