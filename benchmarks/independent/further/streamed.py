"""A small random forecaster of time series: pytorch-tcn, streamed, against keras-tcn.

The reference takes one series at a time, in chunks, and each convolution keeps the end of the last
chunk in a buffer. The port takes the whole batch at once, channels last, and pads on the left.
"""

import numpy as np
import torch
from torch import nn

from benchmarks.independent.calls import call_torch
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, normal, randomise

SERIES, STEPS, CHUNK = 2, 22, 8
SENSORS, WIDTH, KERNEL, HORIZON = 5, 12, 3, 4
DILATIONS = (1, 2, 4)
BLOCKS = len(DILATIONS)
# keras-tcn gives the layers of every block the same names. These are made unique, as `block0_...`.
STEP_NAMES = ("conv1", "norm1", "relu1", "drop1", "conv2", "norm2", "relu2", "drop2", "relu3")


class Streamed(nn.Module):
    def __init__(self):
        super().__init__()
        self.tcn = library("pytorch_tcn").TCN(
            SENSORS,
            [WIDTH] * BLOCKS,
            kernel_size=KERNEL,
            dilations=DILATIONS,
            use_norm="batch_norm",
            input_shape="NLC",
            output_projection=HORIZON,
        )

    def forward(self, batch):
        forecasts = []
        for series in batch.split(1):
            self.tcn.reset_buffers()
            chunks = [self.tcn(chunk, inference=True) for chunk in series.split(CHUNK, dim=1)]
            forecasts.append(torch.cat(chunks, dim=1))
        return torch.cat(forecasts)


def cand_call(model, batch):
    return model(batch)


def make_reference():
    model = randomise(Streamed())
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d)]
    for seed, norm in enumerate(norms):
        mean, log_variance = torch.tensor(0.3 * normal(2, WIDTH, seed=seed))
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(log_variance.exp())
    return model


def make_candidate(**changes):
    import keras

    settings = {
        "nb_filters": WIDTH,
        "kernel_size": KERNEL,
        "dilations": DILATIONS,
        "use_skip_connections": False,
        "use_batch_norm": True,
        "return_sequences": True,
    }
    tcn = library("tcn").TCN(**{**settings, **changes}, name="tcn")
    head = keras.layers.Dense(HORIZON, name="head")
    model = keras.Sequential([keras.Input((STEPS, SENSORS)), tcn, head], name="forecaster")
    for index, block in enumerate(tcn.residual_blocks):
        names = [name for name in STEP_NAMES if tcn.use_batch_norm or "norm" not in name]
        steps = [*block.layers, block.shape_match_conv, block.final_activation]
        for layer, name in zip(steps, [*names, "shortcut", "last_relu"], strict=True):
            layer.name = f"block{index}_{name}"
            layer._path = f"{block.path}/{layer.name}"
        for norm in block.batch_norm_layers:
            norm.epsilon = 1e-5
    return model


def blocks_of(candidate):
    return candidate.get_layer("tcn").residual_blocks


def step(block, name):
    return next(layer for layer in block.layers if layer.name.endswith(name))


def arrays(*tensors):
    return [tensor.detach().numpy() for tensor in tensors]


def convert(reference, candidate, to_keras, fold):
    for source, block in zip(reference.tcn.network, blocks_of(candidate)):
        for index in (1, 2):
            conv, norm = getattr(source, f"conv{index}"), getattr(source, f"norm{index}")
            if fold:
                conv = nn.utils.fuse_conv_bn_eval(conv, norm)
            else:
                values = arrays(norm.weight, norm.bias, norm.running_mean, norm.running_var)
                step(block, f"norm{index}").set_weights(values)
            kernel, bias = arrays(conv.weight, conv.bias)
            step(block, f"conv{index}").set_weights([to_keras(kernel), bias])
        if source.downsample is not None:
            kernel, bias = arrays(*source.downsample.parameters())
            block.shape_match_conv.set_weights([kernel.T, bias])
    kernel, bias = arrays(*reference.tcn.projection_out.parameters())
    candidate.get_layer("head").set_weights([kernel[..., 0].T, bias])


def build(to_keras=np.transpose, fold=False, **changes):
    reference = make_reference()
    candidate = make_candidate(use_batch_norm=not fold, **changes)
    convert(reference, candidate, to_keras, fold)
    return Case(reference, candidate, (normal(SERIES, STEPS, SENSORS),), call_torch, cand_call)


def clean_port():
    return build()


def clean_norms_folded():
    """Each batch norm is folded into the convolution before it."""
    return build(fold=True)


def taps_reversed():
    """The kernels are flipped in time, as if only one of the libraries took a correlation."""
    case = build(to_keras=lambda kernel: kernel.T[::-1])
    places = each(BLOCKS, "block{}_conv1", "block{}_conv2")
    return case.expect(places, ["weight-permuted", "weight-transposed"])


def statistics_not_copied():
    """One batch norm gets its gain and bias alone."""
    case = build()
    norm = step(blocks_of(case.candidate)[1], "norm2")
    norm.moving_mean.assign(np.zeros(WIDTH))
    norm.moving_variance.assign(np.ones(WIDTH))
    return case.expect(["block1_norm2"], ["buffer-differs"])


def skip_connections_left_on():
    """keras-tcn's default: the head gets the sum of the branches, and not the last block."""
    case = build(use_skip_connections=True)
    causes = ["extra-op", "missing-op", "wrong-op"]
    return case.expect(["tcn", "Add_Skip_Connections", "head"], causes)


def dilations_not_doubled():
    """They count up, so the last block has 3 for 4."""
    return build(dilations=(1, 2, 3)).expect(["block2_conv1", "block2_conv2"], ["shift"])


def norm_after_the_activation():
    """In the first half of each block."""
    case = build()
    for block in blocks_of(case.candidate):
        block.layers[1], block.layers[2] = block.layers[2], block.layers[1]
    places = each(BLOCKS, "residual_block_{}", "block{}_relu1", "block{}_norm1")
    return case.expect(places, ["op-order", "activation"])


def no_activation_after_the_sum():
    import keras

    case = build()
    for block in blocks_of(case.candidate):
        block.final_activation.activation = keras.activations.linear
    places = each(BLOCKS, "residual_block_{}", "block{}_last_relu")
    return case.expect(places, ["missing-op", "activation"])


BUILDERS = [
    clean_port,
    clean_norms_folded,
    taps_reversed,
    statistics_not_copied,
    skip_connections_left_on,
    dilations_not_doubled,
    norm_after_the_activation,
    no_activation_after_the_sum,
]
