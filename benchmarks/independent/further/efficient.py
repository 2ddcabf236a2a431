"""A small random EfficientNet: Keras's application against efficientnet-pytorch.

The reference is a flat graph with its channels last, which rescales the pixels itself and has a
layer for each pad, activation, product and sum. The port has nested blocks, pads inside each
convolution, and calls one Swish module many times.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import nn

from benchmarks.independent.calls import as_torch
from benchmarks.independent.case import Case
from benchmarks.independent.further._keras import kernel_to_torch
from benchmarks.independent.support import library, loaded

SIZE, CLASSES, WIDTH_FACTOR, SQUEEZE = 32, 10, 0.25, 0.25
# Repeats, kernel size, stride, expansion, and the channels in and out before WIDTH_FACTOR.
STAGES = [(1, 3, 1, 1, 32, 64), (2, 3, 2, 3, 64, 96), (2, 5, 2, 3, 96, 128)]
BLOCKS = ("block1a", "block2a", "block2b", "block3a", "block3b")
BLOCK_PARTS = {
    "expand_conv": "_expand_conv",
    "expand_bn": "_bn0",
    "dwconv": "_depthwise_conv",
    "bn": "_bn1",
    "se_reduce": "_se_reduce",
    "se_expand": "_se_expand",
    "project_conv": "_project_conv",
    "project_bn": "_bn2",
}
OUTER_PARTS = {
    "stem_conv": "_conv_stem",
    "stem_bn": "_bn0",
    "top_conv": "_conv_head",
    "top_bn": "_bn1",
    "predictions": "_fc",
}
WEIGHT_NAMES = {
    "kernel": "weight",
    "bias": "bias",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def ref_call(model, pixels):
    return model(pixels)


def cand_call(model, pixels):
    return model(as_torch(pixels, model).permute(0, 3, 1, 2) / 255)


def module_names():
    """The port's module for each Keras layer that may have weights."""
    names = dict(OUTER_PARTS)
    for index, block in enumerate(BLOCKS):
        for layer, module in BLOCK_PARTS.items():
            names[f"{block}_{layer}"] = f"_blocks.{index}.{module}"
    return names


def weighted_layers(reference):
    names = module_names()
    return [(layer, names[layer.name]) for layer in reference.layers if layer.name in names]


def is_depthwise(layer):
    return layer.name.endswith("dwconv")


def random_weight(layer, weight, random):
    values = random.standard_normal(weight.shape)
    if weight.name == "kernel":
        fan_in = np.prod(weight.shape[:2] if is_depthwise(layer) else weight.shape[:-1])
        return 1.5 * values / fan_in**0.5  # the gain makes up for Swish and the gates
    if weight.name in ("gamma", "moving_variance"):
        return np.exp(0.2 * values)
    return 0.2 * values


def make_reference():
    from keras.src.applications.efficientnet import EfficientNet

    fields = ("repeats", "kernel_size", "strides", "expand_ratio", "filters_in", "filters_out")
    model = EfficientNet(
        WIDTH_FACTOR,
        1.0,
        SIZE,
        blocks_args=[dict(zip(fields, stage), se_ratio=SQUEEZE) for stage in STAGES],
        weights=None,
        classes=CLASSES,
        classifier_activation=None,
    )
    random = np.random.default_rng(0)
    for layer, _ in weighted_layers(model):
        layer.set_weights([random_weight(layer, weight, random) for weight in layer.weights])
    return model


def converted(reference):
    state = {}
    for layer, module in weighted_layers(reference):
        for weight in layer.weights:
            values = weight.numpy()
            if is_depthwise(layer):
                values = values.transpose(2, 3, 0, 1)
            elif weight.name == "kernel":
                values = kernel_to_torch(values)
            state[f"{module}.{WEIGHT_NAMES[weight.name]}"] = torch.tensor(values)
    return state


def make_candidate(epsilon):
    package = library("efficientnet_pytorch")
    settings = package.GlobalParams(
        width_coefficient=WIDTH_FACTOR,
        depth_coefficient=1.0,
        image_size=SIZE,
        dropout_rate=0.0,
        num_classes=CLASSES,
        batch_norm_momentum=0.99,
        batch_norm_epsilon=epsilon,
        depth_divisor=8,
        include_top=True,
    )
    stages = [package.BlockArgs(*stage, se_ratio=SQUEEZE, id_skip=True) for stage in STAGES]
    return package.EfficientNet(stages, settings)


def build(epsilon=1e-3, skip=None):
    reference = make_reference()
    candidate = loaded(make_candidate(epsilon), converted(reference), skip)
    pixels = np.random.default_rng(1).uniform(0, 255, (3, SIZE, SIZE, 3)).astype(np.float32)
    return Case(reference, candidate, (pixels,), ref_call, cand_call)


def batch_norms(model):
    return [name for name, module in model.named_modules() if isinstance(module, nn.BatchNorm2d)]


def clean_port():
    return build()


def clean_norms_folded():
    """Each batch norm is folded into the convolution before it, as for deployment."""
    case = build()
    model = case.candidate
    names = [name for _, name in weighted_layers(case.reference)]
    for before, name in pairwise(names):
        norm = model.get_submodule(name)
        if isinstance(norm, nn.BatchNorm2d):
            folded = nn.utils.fuse_conv_bn_eval(model.get_submodule(before), norm)
            model.set_submodule(before, folded)
            model.set_submodule(name, nn.Identity().eval())
    return case


def statistics_not_copied():
    """Those of one batch norm."""
    return build(skip=r"_blocks\.2\._bn1\.running").expect(["_blocks.2._bn1"], ["buffer-differs"])


def depthwise_height_for_width():
    """The depthwise kernels are converted with `transpose(2, 3, 1, 0)`."""
    case = build()
    places = [f"_blocks.{index}._depthwise_conv" for index in range(len(BLOCKS))]
    for place in places:
        kernel = case.candidate.get_submodule(place).weight
        kernel.data = kernel.data.transpose(2, 3).contiguous()
    return case.expect(places, ["weight-transposed"])


def torch_default_epsilon():
    case = build(epsilon=1e-5)
    return case.expect(batch_norms(case.candidate), ["norm-epsilon"])


def skip_turned_off():
    """In the last stage, whose second block alone has a residual."""
    case = build()
    case.candidate._blocks[4].id_skip = False
    return case.expect(["_blocks.4", "_conv_head"], ["missing-op"])


def even_padding_at_a_stride():
    """Half a kernel on each side, where Keras pads one less above and to the left."""
    case = build()
    places = []
    for name in ("_conv_stem", "_blocks.1._depthwise_conv", "_blocks.3._depthwise_conv"):
        convolution = case.candidate.get_submodule(name)
        convolution.static_padding = nn.ZeroPad2d(convolution.kernel_size[0] // 2).eval()
        places += [name, f"{name}.static_padding"]
    return case.expect(places, ["shift", "padding"])


def eval_not_called():
    """The port has no dropout, so only its batch norms act otherwise."""
    case = build()
    case.candidate.train()
    return case.expect(batch_norms(case.candidate), ["training-mode"])


BUILDERS = [
    clean_port,
    clean_norms_folded,
    statistics_not_copied,
    depthwise_height_for_width,
    torch_default_epsilon,
    skip_turned_off,
    even_padding_at_a_stride,
    eval_not_called,
]
