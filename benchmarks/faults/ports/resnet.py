"""The first stages of a bottleneck ResNet in Keras, channels last."""

import keras
from keras import layers, ops


class ConvUnit(layers.Layer):
    def __init__(self, filters, size, stride=1, relu=True, **options):
        super().__init__(**options)
        self.margin, self.relu = size // 2, relu
        self.conv = layers.Conv2D(filters, size, stride, use_bias=False, name="conv")
        self.bn = layers.BatchNormalization(epsilon=1e-5, momentum=0.9, name="bn")

    def call(self, x):
        margins = (self.margin, self.margin)
        x = self.conv(ops.pad(x, [(0, 0), margins, margins, (0, 0)]))
        x = self.bn(x)
        return ops.relu(x) if self.relu else x


class Bottleneck(layers.Layer):
    def __init__(self, filters, stride, project, **options):
        super().__init__(**options)
        self.side = ConvUnit(4 * filters, 1, stride, relu=False, name="side") if project else None
        self.squeeze = ConvUnit(filters, 1, name="squeeze")
        self.look = ConvUnit(filters, 3, stride, name="look")
        self.expand = ConvUnit(4 * filters, 1, relu=False, name="expand")
        self.relu = layers.ReLU(name="relu")

    def call(self, x):
        skip = x if self.side is None else self.side(x)
        return self.relu(self.expand(self.look(self.squeeze(x))) + skip)


class Classifier(keras.Model):
    def __init__(self):
        super().__init__(name="classifier")
        self.stem = ConvUnit(64, 7, 2, name="stem")
        self.rim = layers.ZeroPadding2D(1, name="rim")
        self.pool = layers.MaxPooling2D(3, 2, name="pool")
        self.blocks = [
            Bottleneck(64, 1, project=True, name="c2a"),
            Bottleneck(128, 2, project=True, name="c3a"),
            Bottleneck(128, 1, project=False, name="c3b"),
        ]
        self.flat = layers.Flatten(name="flat")
        self.scores = layers.Dense(1000, name="scores")

    def call(self, images):
        x = self.stem(images)
        x = self.pool(self.rim(x))
        for block in self.blocks:
            x = block(x)
        _, height, width, channels = x.shape
        quarters = ops.mean(ops.reshape(x, (-1, 2, height // 2, 2, width // 2, channels)), (2, 4))
        return self.scores(self.flat(ops.transpose(quarters, (0, 3, 1, 2))))


def convert(weights):
    source = {name.removeprefix("resnet."): value.numpy() for name, value in weights.items()}
    model = Classifier()
    model(ops.zeros((1, 16, 16, 3)))

    def fill(unit, name):
        unit.conv.set_weights([source[f"{name}.convolution.weight"].transpose(2, 3, 1, 0)])
        parts = ("weight", "bias", "running_mean", "running_var")
        unit.bn.set_weights([source[f"{name}.normalization.{part}"] for part in parts])

    fill(model.stem, "embedder.embedder")
    for block, (stage, index) in zip(model.blocks, ((0, 0), (1, 0), (1, 1)), strict=True):
        name = f"encoder.stages.{stage}.layers.{index}"
        for i, unit in enumerate((block.squeeze, block.look, block.expand)):
            fill(unit, f"{name}.layer.{i}")
        if block.side is not None:
            fill(block.side, f"{name}.shortcut")
    model.scores.set_weights([source["classifier.1.weight"].T, source["classifier.1.bias"]])
    return model
