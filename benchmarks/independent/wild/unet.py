"""A small random Stable Diffusion UNet in diffusers against its ONNX export.

A fault is planted in the copy that is exported. Its places are the nodes that came from the faulty
modules, with dots for slashes, and those modules themselves.
"""

import re
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import library, loaded, normal, randomise

NAMES = ["sample", "timestep", "text"]
SETTINGS = {
    "block_out_channels": (32, 64),
    "layers_per_block": 1,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "mid_block_type": None,
    "cross_attention_dim": 24,
    "attention_head_dim": 4,
    "norm_num_groups": 8,
}


def ref_call(model, *inputs):
    return model(*(as_torch(value, model) for value in inputs)).sample


def cand_call(graph, *inputs):
    return graph(*inputs)["noise"]


def sample(rows=2, size=8, step=37):
    return normal(rows, 4, size, size), np.array([step], np.int64), normal(rows, 5, 24, seed=2)


def export(model, inputs, dynamo=False):
    """The loaded graph, and the names of its nodes."""
    import onnx

    from pytest_parity import load

    axes = None if dynamo else {"sample": {0: "rows", 2: "height", 3: "width"}, "text": {0: "rows"}}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = str(Path(folder, "unet.onnx"))
        options = {
            "input_names": NAMES,
            "output_names": ["noise"],
            "dynamic_axes": axes,
            "external_data": False,
        }
        torch.onnx.export(
            model, tuple(map(torch.tensor, inputs)), path, dynamo=dynamo, verbose=False, **options
        )
        return load(f"onnx:{path}"), [node.name for node in onnx.load(path).graph.node]


def build(place=None, causes=(), edit=None, inputs=None, dynamo=False, **changes):
    unet = library("diffusers").UNet2DConditionModel
    reference = randomise(unet(**SETTINGS))
    copy = loaded(unet(**{**SETTINGS, **changes}), reference.state_dict())
    if edit:
        edit(copy)
    graph, nodes = export(copy, sample(), dynamo)
    case = Case(reference, graph, inputs or sample(), ref_call, cand_call)
    if place:
        names = [node.replace("/", ".") for node in nodes] + [
            name for name, _ in copy.named_modules()
        ]
        places = [name for name in names if re.search(place, name)]
        assert any(name.startswith(".") for name in places)
        case.expect(places, causes)
    return case


def clean_port():
    return build()


def clean_other_size():
    return build(inputs=sample(rows=3, size=12, step=981))


def clean_dynamo():
    return build(dynamo=True)


def norm_epsilon():
    return build(r"resnets\.\d\.norm\d|conv_norm_out", ["norm-epsilon"], norm_eps=1e-6)


def sines_first():
    return build(r"time_proj|time_embedding\.linear_1", ["layout"], flip_sin_to_cos=False)


def frequency_shift():
    """Unlisted: the timestep's frequencies are spread over one step fewer."""
    return build(r"time_proj|time_embedding\.linear_1", ["unknown", "buffer-differs"], freq_shift=1)


def norm_groups():
    """Unlisted: the group norms have 16 groups, and not 8."""
    place = r"resnets\.\d\.norm\d|attentions\.\d\.norm\b|conv_norm_out"
    return build(place, ["unknown", "layout"], norm_num_groups=16)


def downsample_padding():
    """The padding is after the image alone, as in the VAE."""
    return build("downsamplers", ["shift", "padding"], downsample_padding=0)


def bilinear_upsampling():
    """Unlisted: bilinear for nearest."""

    class Bilinear(library("diffusers.models.upsampling").Upsample2D):
        def forward(self, x, *args, **kwargs):
            return self.conv(torch.nn.functional.interpolate(x, scale_factor=2.0, mode="bilinear"))

    return build(
        "upsamplers",
        ["unknown"],
        edit=lambda unet: rewrite(unet.up_blocks[0].upsamplers[0], Bilinear),
    )


def geglu_halves_swapped():
    def edit(unet):
        layer = unet.up_blocks[1].attentions[0].transformer_blocks[0].ff.net[0].proj
        for weight in layer.parameters():
            weight.data = weight.data.roll(len(weight) // 2, 0)

    return build(
        r"up_blocks\.1\.attentions\.0\.transformer_blocks\.0\.ff\.net\.0",
        ["weight-permuted"],
        edit=edit,
    )


BUILDERS = [
    clean_port,
    clean_other_size,
    clean_dynamo,
    norm_epsilon,
    sines_first,
    frequency_shift,
    norm_groups,
    downsample_padding,
    bilinear_upsampling,
    geglu_halves_swapped,
]
