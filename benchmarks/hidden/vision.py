"""Faults in image models."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.hidden.case import Case, register
from benchmarks.hidden.common import ENCODER, copies, hidden, output, patch, sides


def image(height=32, width=32, rows=1):
    return torch.randn(rows, 3, height, width)


@register
def dinov2_positions_resized_bilinear():
    """Position embeddings are resized bilinearly, not bicubically, away from the trained size."""
    settings = ENCODER | {"image_size": 32, "patch_size": 8}
    reference, candidate, correct = sides("Dinov2Model", settings)

    @patch(candidate.embeddings, "interpolate_pos_encoding")
    def resize(self, embeddings, height, width):
        first, grid = self.position_embeddings[:, :1], self.position_embeddings[:, 1:]
        grid = grid.unflatten(1, (4, 4)).permute(0, 3, 1, 2)
        grid = functional.interpolate(grid, (height // 8, width // 8), mode="bilinear")
        return torch.cat([first, grid.flatten(2).transpose(1, 2)], 1)

    return Case(reference, candidate, correct, image(), image(48, 48), hidden)


@register
def swin_shift_mask_transposed():
    """The mask of the shifted windows is built with height and width swapped."""
    settings = {
        "image_size": 32,
        "patch_size": 4,
        "embed_dim": 16,
        "depths": [2],
        "num_heads": [2],
        "window_size": 4,
        "initializer_range": 0.15,
    }
    reference, candidate, correct = sides("SwinModel", settings)

    @patch(candidate.encoder.layers[0].blocks[1], "get_attn_mask")
    def transposed(self, height, width, **kwargs):
        return type(self).get_attn_mask(self, width, height, **kwargs)

    return Case(reference, candidate, correct, image(), image(32, 48), hidden)


@register
def resnet_pool_rounds_up():
    """Pooling rounds its size up, as Caffe does, which matters on an odd feature map."""
    settings = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    reference, candidate, correct = sides("ResNetModel", settings)
    for model in (reference, correct):
        model.embedder.pooler = nn.MaxPool2d(2)
    candidate.embedder.pooler = nn.MaxPool2d(2, ceil_mode=True)

    def pooled(model, pixels):
        return model(pixels).pooler_output

    return Case(reference, candidate, correct, image(), image(34, 34), pooled)


@register
def mobilenet_relu6_uncapped():
    """ReLU stands in for ReLU6, and only pixels of a wide range reach the cap."""
    settings = {"image_size": 32, "depth_multiplier": 0.25}
    reference, candidate, correct = sides("MobileNetV1Model", settings, hidden_act="relu")
    # The default weights shrink the signal to nothing over 27 layers.
    for module in reference.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
    for port in (candidate, correct):
        port.load_state_dict(reference.state_dict())
    pixels = torch.rand(1, 3, 32, 32)
    return Case(reference, candidate, correct, pixels, pixels * 255, hidden)


@register
def instance_norm_over_batch():
    """Instance norm is ported as batch norm on live statistics, which mixes the rows."""
    stylizer = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.InstanceNorm2d(8, affine=True),
        nn.ReLU(),
        nn.Conv2d(8, 3, 3, padding=1),
    )
    reference, candidate, correct = copies(stylizer)
    candidate[1] = nn.BatchNorm2d(8, track_running_stats=False).eval()
    return Case(reference, candidate, correct, image(), image(rows=2), output)
