"""Three blocks of ResNet-50: torch against Keras.

The last map is pooled to 2 x 2, which gives the real classifier its 2,048 inputs and makes the
order of the flatten matter.
"""

from functools import cache

import numpy as np
import torch

from benchmarks.faults.common import assign, forget_statistics, pretrained, rewrite
from benchmarks.faults.planting import Edit, Family, bug


@cache
def reference():
    model = pretrained("ResNetForImageClassification", "microsoft/resnet-50")
    stages = model.resnet.encoder.stages
    del stages[2:], stages[0].layers[1:], stages[1].layers[2:]
    model.resnet.pooler = torch.nn.AdaptiveAvgPool2d(2)
    for module in model.modules():
        if isinstance(module, torch.nn.ReLU):
            module.inplace = True
    return model.eval()


def images(count, height, width, seed=0):
    """Smooth patches of colour with some grain, channels first."""
    rng = np.random.default_rng(seed)
    coarse = torch.tensor(rng.normal(size=(count, 3, 6, 6)))
    smooth = torch.nn.functional.interpolate(coarse, (height, width), mode="bicubic").numpy()
    return {"inputs": ((smooth + 0.2 * rng.normal(size=smooth.shape)).astype(np.float32),)}


def cand_call(model, pixels):
    from keras import ops

    return model(ops.transpose(pixels, (0, 2, 3, 1)))


case = Family(
    "resnet",
    reference=reference,
    weights=lambda: reference().state_dict(),
    ref_call=lambda model, pixels: model(pixels).logits,
    cand_call=cand_call,
    **images(2, 48, 48),
).case


def swap_height_and_width(kernel):
    return kernel.swapaxes(0, 1)


FOLDED = [
    Edit("use_bias=False, ", ""),
    Edit('self.bn = layers.BatchNormalization(epsilon=1e-5, momentum=0.9, name="bn")', "pass"),
    Edit("x = self.bn(x)", "pass"),
    Edit("unit.conv.set_weights([source[", "(kernel,) = ([source["),
    Edit("unit.bn.set_weights([source[", "gamma, beta, mean, variance = ([source["),
    Edit(
        "for part in parts])",
        "for part in parts])\n"
        "        gain = gamma / (variance + 1e-5) ** 0.5\n"
        "        unit.conv.set_weights([kernel * gain, beta - mean * gain])",
    ),
]
FUNCTIONAL = Edit(
    "    return model",
    "    images = keras.Input((48, 48, 3))\n    return keras.Model(images, model.call(images))",
)
FLATTEN_AS_IS = Edit("ops.transpose(quarters, (0, 3, 1, 2))", "quarters")
REORDERED_CLASSIFIER = [
    FLATTEN_AS_IS,
    Edit(
        'source["classifier.1.weight"].T',
        'source["classifier.1.weight"].reshape(-1, 512, 4).T.reshape(2048, -1)',
    ),
]

KERAS_EPSILON = ("norm-epsilon", ".", assign("epsilon", 1e-3))
SWAPPED = ("weight-transposed weight-permuted", ".", rewrite("kernel", swap_height_and_width))
SAME = [
    Edit(
        "self.margin, self.relu = size // 2,", "self.margin, self.relu = size // 2 * (size != 7),"
    ),
    Edit("size, stride, ", 'size, stride, "same" if size == 7 else "valid", '),
]
UNITS = ["stem", "c2a.side", "c2a.squeeze", "c2a.look", "c2a.expand"]

CASES = [
    case("correct", quick=True),
    case("correct-other-size", images(1, 32, 64, seed=1)),
    case("correct-three-images", images(3, 16, 16, seed=2)),
    case("correct-folded-batch-norm", FOLDED),
    case("correct-functional", FUNCTIONAL),
    case("correct-reordered-classifier", REORDERED_CLASSIFIER),
    case("keras-epsilon-first-five", bug(*KERAS_EPSILON, at=[f"{unit}.bn" for unit in UNITS])),
    case("keras-epsilon-late", bug(*KERAS_EPSILON, at="c3b.expand.bn"), quick=True),
    case("statistics-lost", bug("buffer-differs", ".", forget_statistics, at="c3a.look.bn")),
    case(
        "deviation-for-variance",
        bug("buffer-differs", ".", rewrite("moving_variance", np.sqrt), at="c2a.squeeze.bn"),
    ),
    case("height-and-width-swapped", bug(*SWAPPED, at="c3b.look.conv")),
    case(
        "square-kernel-transposed",
        bug(
            "weight-transposed",
            ".",
            rewrite("kernel", lambda kernel: kernel.swapaxes(2, 3)),
            at="c2a.squeeze.conv",
        ),
    ),
    case("same-padding-in-stem", bug("shift", "stem.conv stem", *SAME)),
    case(
        "same-padding-in-pool",
        bug(
            "shift",
            "pool",
            Edit('self.rim = layers.ZeroPadding2D(1, name="rim")', "pass"),
            Edit("self.pool(self.rim(x))", "self.pool(x)"),
            Edit("MaxPooling2D(3, 2, ", 'MaxPooling2D(3, 2, "same", '),
        ),
    ),
    case("flattened-channels-last", bug("layout", ". flat", FLATTEN_AS_IS)),
    case("relu6", bug("activation", ".", assign("max_value", 6.0), at="c3a.relu")),
    case("leaky-relu", bug("activation", ".", assign("negative_slope", 0.01), at="c2a.relu")),
    case(
        "relu-before-sum",
        bug("extra-op", ". /c3b /c3b.relu", assign("relu", True), at="c3b.expand"),
    ),
    case(
        "batch-statistics",
        bug(
            "training-mode",
            "stem.bn stem",
            Edit("self.stem(images)", "self.stem(images, training=True)"),
            # Keras would hand the flag on to every later layer that is not given its own.
            Edit("block(x)", "block(x, training=False)"),
        ),
    ),
    case(
        "inputs-rescaled-twice",
        bug("scale", ". stem stem.conv", Edit("self.stem(images)", "self.stem(images / 255)")),
    ),
    case("folded+height-and-width-swapped", FOLDED, bug(*SWAPPED, at="c3a.look.conv")),
    case(
        "folded+bias-lost",
        FOLDED,
        bug("offset weight-differs", ".", rewrite("bias", np.zeros_like), at="c2a.look.conv"),
    ),
    case("functional+keras-epsilon", FUNCTIONAL, bug(*KERAS_EPSILON, at="c3a.side.bn")),
]
