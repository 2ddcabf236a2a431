"""A small random ResNeSt: jax-resnet's Flax linen model against timm's.

The reference sees one image, with its channels last, and `jax.vmap` maps it over the batch. It is a
flat list of blocks, whose attention cuts the channels into a list of parts and adds them up. The
port takes the batch through nested stages, and keeps the parts on an axis of their own.
"""

from functools import partial

import numpy as np
import torch

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.further._keras import kernel_to_torch
from benchmarks.independent.support import library, loaded, normal, renamed, swap

SIZE, CLASSES, STEM = 64, 10, 8
DEPTHS, WIDTHS = (1, 2, 1, 1), (8, 12, 16, 20)
BLOCKS = ("layer1.0", "layer2.0", "layer2.1", "layer3.0", "layer4.0")
STRIDED = ("layer2.0", "layer3.0", "layer4.0")
NAMES = {
    r"^layers_0\.ConvBlock_0\.Conv_0": "conv1.0",
    r"^layers_0\.ConvBlock_0\.BatchNorm_0": "conv1.1",
    r"^layers_0\.ConvBlock_1\.Conv_0": "conv1.3",
    r"^layers_0\.ConvBlock_1\.BatchNorm_0": "conv1.4",
    r"^layers_0\.ConvBlock_2\.Conv_0": "conv1.6",
    r"^layers_0\.ConvBlock_2\.BatchNorm_0": "bn1",
    **{f"^layers_{index}": block for index, block in enumerate(BLOCKS, start=2)},
    f"^layers_{len(BLOCKS) + 3}": "fc",
    r"SplAtConv2d_0\.ConvBlock_0\.Conv_0": "conv2.conv",
    r"SplAtConv2d_0\.ConvBlock_0\.BatchNorm_0": "conv2.bn0",
    r"SplAtConv2d_0\.ConvBlock_1\.Conv_0": "conv2.fc1",
    r"SplAtConv2d_0\.ConvBlock_1\.BatchNorm_0": "conv2.bn1",
    r"SplAtConv2d_0\.Conv_0": "conv2.fc2",
    r"ResNeStSkipConnection_0\.ConvBlock_0\.Conv_0": "downsample.1",
    r"ResNeStSkipConnection_0\.ConvBlock_0\.BatchNorm_0": "downsample.2",
    r"ConvBlock_0\.Conv_0": "conv1",
    r"ConvBlock_0\.BatchNorm_0": "bn1",
    r"ConvBlock_1\.Conv_0": "conv3",
    r"ConvBlock_1\.BatchNorm_0": "bn3",
    r"(kernel|scale)$": "weight",
    r"(mean|var)$": r"running_\1",
}


def ref_call(model, pixels):
    import jax

    return jax.vmap(lambda image: model(image[None])[0])(pixels)


def cand_call(model, pixels):
    return model(as_torch(pixels, model).permute(0, 3, 1, 2))


def random_weight(name, shape, random):
    values = random.standard_normal(shape)
    if name == "kernel":
        values *= (2 / np.prod(shape[:-1])) ** 0.5
    elif name in ("scale", "var"):
        values = np.exp(0.2 * values)
    else:
        values *= 0.2
    return values.astype(np.float32)


def make_reference():
    """The model bound to its weights, and those weights by their paths."""
    import jax
    from flax.traverse_util import flatten_dict, unflatten_dict

    package = library("jax_resnet")
    attention = partial(package.SplAtConv2d, match_reference=True)  # with a bias before its norm
    model = package.ResNet(
        partial(package.ResNeStBottleneckBlock, splat_cls=attention),
        stage_sizes=DEPTHS,
        hidden_sizes=WIDTHS,
        n_classes=CLASSES,
        stem_cls=partial(package.ResNetDStem, stem_width=STEM),
    )
    shapes = jax.eval_shape(model.init, jax.random.key(0), normal(1, SIZE, SIZE, 3))
    random = np.random.default_rng(0)
    weights = {
        path: random_weight(path[-1], leaf.shape, random)
        for path, leaf in flatten_dict(shapes).items()
    }
    return model.bind(jax.tree.map(jax.numpy.array, unflatten_dict(weights))), weights


def converted(weights):
    state = {
        ".".join(path[1:]): torch.tensor(kernel_to_torch(value) if value.ndim > 1 else value)
        for path, value in weights.items()
    }
    return renamed(state, NAMES)


def timm():
    return library("timm", without="torchvision")


def make_candidate(pool_first=False, **changes):
    torch.manual_seed(0)
    return timm().models.resnet.ResNet(
        timm().models.resnest.ResNestBottleneck,
        DEPTHS,
        channels=WIDTHS,
        num_classes=CLASSES,
        stem_type="deep",
        stem_width=STEM,
        avg_down=True,
        block_args={"radix": 2, "avd": True, "avd_first": pool_first},
        **changes,
    )


def build(skip=None, **changes):
    reference, weights = make_reference()
    candidate = loaded(make_candidate(**changes), converted(weights), skip)
    return Case(reference, candidate, (normal(3, SIZE, SIZE, 3),), ref_call, cand_call)


def clean_port():
    return build()


def clean_bias_moved_into_the_norm():
    """The attention's first layer has no bias, which is taken off the running mean after it."""
    case = build()
    for block in BLOCKS:
        attention = case.candidate.get_submodule(f"{block}.conv2")
        attention.bn1.running_mean -= attention.fc1.bias.detach()
        attention.fc1.bias = None
    return case


def bias_before_a_norm_not_loaded():
    """The converter takes it that a convolution before a batch norm has none."""
    places = [f"{block}.conv2.fc1" for block in BLOCKS]
    return build(skip=r"fc1\.bias").expect(places, ["weight-differs", "offset"])


def stem_norms_exchanged():
    """The first two, which have one width."""
    case = build()
    swap(case.candidate.conv1[1], case.candidate.conv1[4])
    return case.expect(["conv1.1", "conv1.4"], ["weight-permuted"])


def pooled_before_the_attention():
    """The setting of the library's fast variants. The reference pools after it."""
    ends = ("", ".avd_first", ".conv2", ".conv2.conv")
    places = [f"{block}{end}" for block in STRIDED for end in ends]
    return build(pool_first=True).expect(places, ["op-order", "extra-op", "shape"])


def head_pools_mean_and_maximum():
    """The average of the two, where the reference takes the mean."""
    places = ["global_pool", "global_pool.pool", "global_pool.flatten", "fc"]
    return build(global_pool="avgmax").expect(places, ["extra-op", "wrong-op"])


def pads_left_out_of_the_average():
    """The pool is written as TensorFlow's acts, and Flax counts the zeros at the border."""
    case = build()
    for block in STRIDED:
        pool = torch.nn.AvgPool2d(3, 2, padding=1, count_include_pad=False)
        case.candidate.get_submodule(block).avd_last = pool.eval()
    # The reference's pool is functional code.
    places = [f"{block}{end}" for block in STRIDED for end in ("", ".avd_last", ".conv3")]
    return case.expect(places, ["padding"])


def softmax_over_the_channels():
    """Each part's channels compete, where each channel's parts should."""
    case = build()

    class Softmax(timm().layers.split_attn.RadixSoftmax):
        def forward(self, x):
            return x.reshape(len(x), self.radix, -1).softmax(-1).flatten(1)

    for block in BLOCKS:
        rewrite(case.candidate.get_submodule(f"{block}.conv2.rsoftmax"), Softmax)
    # The reference's softmax is functional code.
    places = [f"{block}.conv2{end}" for block in BLOCKS for end in ("", ".rsoftmax")]
    return case.expect(places, ["layout"])


BUILDERS = [
    clean_port,
    clean_bias_moved_into_the_norm,
    bias_before_a_norm_not_loaded,
    stem_norms_exchanged,
    pooled_before_the_attention,
    head_pools_mean_and_maximum,
    pads_left_out_of_the_average,
    softmax_over_the_channels,
]
