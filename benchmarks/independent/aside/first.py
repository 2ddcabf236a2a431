"""A small random pyramid of vision transformers: timm's PVTv2 against KerasHub's MiT.

The reference takes one image at a time through nested stages, and has one layer for keys and
values. The port is a flat graph over the batch, with a layer for each. In the first two stages
there are fewer keys than queries.
"""

import torch
from torch import nn

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.further._keras import keras_hub_module, kernel_to_keras
from benchmarks.independent.support import library, normal, randomise

IMAGES, SIZE = 2, 48
DEPTHS, WIDTHS, HEADS, REDUCTIONS = (1, 2, 1), (8, 16, 24), (1, 2, 3), (4, 2, 1)
STAGES = range(len(DEPTHS))
EPSILON = 1e-6


def ref_call(model, pixels):
    images = as_torch(pixels, model).permute(0, 3, 1, 2)
    features = [model.forward_features(image) for image in images.split(1)]
    return torch.cat(features).permute(0, 2, 3, 1)


def cand_call(model, pixels):
    return model(pixels)


def make_reference():
    model = library("timm", "torchvision").models.pvt_v2.PyramidVisionTransformerV2(
        num_classes=0,
        depths=DEPTHS,
        embed_dims=WIDTHS,
        num_heads=HEADS,
        sr_ratios=REDUCTIONS,
        mlp_ratios=4,
    )
    for stage in model.stages:
        for block in stage.blocks:
            block.mlp.act = nn.GELU("tanh")  # the only form that KerasHub's has
    return randomise(model)


def make_candidate(heads):
    backbone = keras_hub_module("mit.mit_backbone").MiTBackbone
    library("keras").utils.clear_session(free_memory=False)  # so the layers get the same names
    model = backbone(
        layerwise_depths=DEPTHS,
        num_layers=len(DEPTHS),
        layerwise_num_heads=heads,
        layerwise_sr_ratios=REDUCTIONS,
        max_drop_path_rate=0.0,
        layerwise_patch_sizes=(7, 3, 3),
        layerwise_strides=(4, 2, 2),
        image_shape=(SIZE, SIZE, 3),
        hidden_dims=WIDTHS,
    )
    for norm in stage_norms(model):
        norm.epsilon = EPSILON
    return model


def stage_norms(candidate):
    return [layer for layer in candidate.layers if hasattr(layer, "epsilon")]


def embedding(candidate, stage):
    return candidate.get_layer(f"patch_and_embed_{stage}")


def blocks(candidate, stages=STAGES):
    return [
        candidate.get_layer(f"hierarchical_encoder_{stage}_{index}")
        for stage in stages
        for index in range(DEPTHS[stage])
    ]


def names(*layers):
    return [layer.name for layer in layers]


def fill(layer, weight, bias):
    weight, bias = weight.detach().numpy(), bias.detach().numpy()
    layer.set_weights([kernel_to_keras(weight), bias])


def copy(source, layer):
    fill(layer, source.weight, source.bias)


def split_in_halves(fused, heads):
    return fused.chunk(2)


def convert_block(source, block, split):
    copy(source.norm1, block.norm1)
    copy(source.norm2, block.norm2)
    for name in ("q", "proj", "sr", "norm"):
        if getattr(source.attn, name) is not None:
            copy(getattr(source.attn, name), getattr(block.attn, name))
    weights, biases = (split(part, source.attn.num_heads) for part in source.attn.kv.parameters())
    for layer, weight, bias in zip((block.attn.k, block.attn.v), weights, biases):
        fill(layer, weight, bias)
    copy(source.mlp.fc1, block.mlp.fc1)
    copy(source.mlp.fc2, block.mlp.fc2)
    fill(block.mlp.dwconv, source.mlp.dwconv.weight.transpose(0, 1), source.mlp.dwconv.bias)


def build(heads=HEADS, split=split_in_halves):
    reference, candidate = make_reference(), make_candidate(heads)
    for index, (stage, norm) in enumerate(zip(reference.stages, stage_norms(candidate))):
        patches = stage.downsample or reference.patch_embed
        copy(patches.proj, embedding(candidate, index).proj)
        copy(patches.norm, embedding(candidate, index).norm)
        for source, block in zip(stage.blocks, blocks(candidate, [index])):
            convert_block(source, block, split)
        copy(stage.norm, norm)
    return Case(reference, candidate, (normal(IMAGES, SIZE, SIZE, 3),), ref_call, cand_call)


def clean_port():
    return build()


def clean_scale_folded_into_the_queries():
    case = build()
    for block in blocks(case.candidate):
        attention = block.attn
        attention.q.set_weights([weight * attention.scale for weight in attention.q.get_weights()])
        attention.scale = 1.0
    return case


def keys_and_values_split_by_head():
    """As if each head's keys were followed by its values. With one head it is the same."""

    def split(fused, heads):
        return [part.flatten(0, 1) for part in fused.unflatten(0, (heads, 2, -1)).unbind(1)]

    case = build(split=split)
    attentions = [block.attn for block in blocks(case.candidate, [1, 2])]
    # The reference has no result for the keys or the values alone.
    places = [name for layer in attentions for name in names(layer, layer.k, layer.v)]
    return case.expect(places, ["weight-permuted"])


def depthwise_kernels_transposed():
    """All four axes are reversed, which gives the right shape and exchanges height and width."""
    case = build()
    convolutions = [block.mlp.dwconv for block in blocks(case.candidate)]
    for layer in convolutions:
        kernel, bias = layer.get_weights()
        layer.set_weights([kernel.swapaxes(0, 1), bias])
    return case.expect(names(*convolutions), ["weight-transposed"])


def heads_doubled_at_each_stage():
    """So the last has 4 for 3, and with them another scale."""
    case = build(heads=(1, 2, 4))
    (block,) = blocks(case.candidate, [2])
    return case.expect(names(block.attn, block.attn.dropout, block.attn.proj), ["layout"])


def stage_norms_with_the_default_epsilon():
    case = build()
    for norm in stage_norms(case.candidate):
        norm.epsilon = 1e-3
    return case.expect(names(*stage_norms(case.candidate)), ["norm-epsilon"])


def patches_padded_as_same():
    """The explicit padding is replaced by `same`, which is uneven at these strides."""
    case = build()
    places = []
    for stage in STAGES:
        patches = embedding(case.candidate, stage)
        patches.padding.padding = ((0, 0), (0, 0))
        patches.proj.padding = "same"
        places += names(patches, patches.padding, patches.proj)
    return case.expect(places, ["shift", "padding"])


def activation_before_the_convolution():
    """In each MLP it follows the first layer, as in a plain transformer."""
    case = build()
    ops = library("keras").ops

    class FeedForward(keras_hub_module("mit.mit_layers").MixFFN):
        def call(self, x):
            hidden = ops.gelu(self.fc1(x))
            _, length, width = hidden.shape
            side = round(length**0.5)
            grid = self.dwconv(ops.reshape(hidden, (-1, side, side, width)))
            return self.fc2(ops.reshape(grid, (-1, length, width)))

    places = []
    for block in blocks(case.candidate):
        rewrite(block.mlp, FeedForward)
        places += names(block.mlp, block.mlp.dwconv)
    return case.expect(places, ["op-order"])


BUILDERS = [
    clean_port,
    clean_scale_folded_into_the_queries,
    keys_and_values_split_by_head,
    depthwise_kernels_transposed,
    heads_doubled_at_each_stage,
    stage_norms_with_the_default_epsilon,
    patches_padded_as_same,
    activation_before_the_convolution,
]
