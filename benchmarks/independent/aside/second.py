"""A small random StyleGAN2 generator that mixes two styles: spandrel's against flaxmodels'.

The reference makes a kernel for each image, and folds the batch into the groups of one
convolution. The port, in Flax linen, shares a kernel and scales the channels before and after it.
It maps both codes in one batch, and has a block for each size where the reference has flat lists.
"""

from contextlib import nullcontext
from unittest import mock

import torch
from torch import nn

from benchmarks.independent.calls import call_torch
from benchmarks.independent.case import Case
from benchmarks.independent.further._keras import kernel_to_keras
from benchmarks.independent.support import library, normal

IMAGES, SIZE, CHANNELS, STYLE = 3, 16, 8, 12
MAPPING_LAYERS, RATE, TRUNCATION = 2, 0.01, 0.7
STYLES, CROSSOVER = 6, 3  # the second code gives the styles from the crossover on
BLOCKS = [f"synthesis.SynthesisBlock_{index}" for index in range(3)]
CONVOLUTIONS = [
    f"{BLOCKS[block]}.SynthesisLayer_{layer}"
    for block, layer in [(0, 0), (1, 0), (1, 1), (2, 0), (2, 1)]
]
UPSAMPLING = CONVOLUTIONS[1::2]
TO_RGB = [f"{block}.ToRGBLayer_0" for block in BLOCKS]
MAPPING = [f"mapping.LinearLayer_{index}" for index in range(MAPPING_LAYERS)]


def biased_leaky_relu(x, bias, slope=0.2, gain=2**0.5):
    """For the one step that the library has only as a CUDA kernel."""
    return gain * nn.functional.leaky_relu(x + bias.view(-1, *[1] * (x.ndim - 2)), slope)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        package = "spandrel.architectures.GFPGAN.__arch"
        for name in ("fused_act", "stylegan2_arch"):
            module = library(f"{package}.{name}", without="torchvision")
            module.fused_leaky_relu = biased_leaky_relu
        self.generator = module.StyleGAN2Generator(
            SIZE, STYLE, MAPPING_LAYERS, lr_mlp=RATE, narrow=CHANNELS / 512
        )
        self.register_buffer("mean_style", 0.5 * torch.randn(STYLE))

    def forward(self, coarse, fine):
        images, _ = self.generator(
            [coarse, fine],
            randomize_noise=False,
            truncation=TRUNCATION,
            truncation_latent=self.mean_style,
            inject_index=CROSSOVER,
        )
        return images.permute(0, 2, 3, 1)


def cand_call(model, coarse, fine):
    import jax.numpy as jnp

    return model(jnp.asarray(coarse), jnp.asarray(fine))


def make_reference():
    """The kernels keep the library's own random values, which suit its gains."""
    torch.manual_seed(0)
    model = Mixer()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("bias"):
                weight += 0.2 * torch.randn_like(weight) / (RATE if "style_mlp" in name else 1)
            elif weight.numel() == 1:  # the strength of the noise
                weight.uniform_(0.1, 0.4)
    return model.eval()


def converted(reference, flip, built_in_bias, rate):
    from flax.traverse_util import unflatten_dict

    generator = reference.generator
    flat = {
        "params.synthesis.const": generator.constant_input.weight.permute(0, 2, 3, 1),
        "moving_stats.mapping.w_avg": reference.mean_style,
    }
    for path, layer in zip(MAPPING, generator.style_mlp[1:], strict=True):
        flat[f"params.{path}.weight"] = layer.weight.T * (RATE / rate)
        flat[f"params.{path}.bias"] = layer.bias * (RATE / rate)
    convolutions = [generator.style_conv1, *generator.style_convs]
    for index, (path, layer) in enumerate(zip(CONVOLUTIONS, convolutions, strict=True)):
        noise = generator.noises.get_buffer(f"noise{index}")
        flat[f"noise_consts.{path}.noise_const"] = noise.permute(0, 2, 3, 1)
        flat[f"params.{path}.noise_strength"] = layer.weight[0]
        flat[f"params.{path}.bias"] = layer.activate.bias
    to_rgb = [generator.to_rgb1, *generator.to_rgbs]
    for path, layer in zip(TO_RGB, to_rgb, strict=True):
        flat[f"params.{path}.bias"] = layer.bias.flatten()
    for path, layer in zip(CONVOLUTIONS + TO_RGB, convolutions + to_rgb):
        kernel, affine = layer.modulated_conv.weight[0], layer.modulated_conv.modulation
        kernel = kernel.flip(2, 3) if flip and path in UPSAMPLING else kernel
        flat[f"params.{path}.weight"] = kernel_to_keras(kernel.detach().numpy())
        flat[f"params.{path}.LinearLayer_0.weight"] = affine.weight.T
        flat[f"params.{path}.LinearLayer_0.bias"] = affine.bias - built_in_bias
    return unflatten_dict(flat, sep=".")


def flax_package():
    """It calls an argument of `reshape` by a name that JAX has dropped."""
    import jax.numpy as jnp

    class OlderNumpy:
        def __getattr__(self, name):
            return getattr(jnp, name)

        def reshape(self, array, newshape):
            return jnp.reshape(array, newshape)

    package = library("flaxmodels.stylegan2.generator")
    package.ops.jnp = OlderNumpy()
    return package


def make_candidate(rate=RATE, use_noise=True, is_coarse=None, upsample=None):
    import jax.numpy as jnp
    from flax import linen

    package = flax_package()
    is_coarse = is_coarse or (lambda index: index < CROSSOVER)

    class FlaxMixer(linen.Module):
        @linen.compact
        def __call__(self, coarse, fine):
            mapping = package.MappingNetwork(
                z_dim=STYLE,
                w_dim=STYLE,
                layer_features=STYLE,
                num_ws=STYLES,
                num_layers=MAPPING_LAYERS,
                lr_multiplier=rate,
                name="mapping",
            )
            synthesis = package.SynthesisNetwork(
                SIZE, w_dim=STYLE, fmap_max=CHANNELS, use_noise=use_noise, name="synthesis"
            )
            both = mapping(jnp.concatenate([coarse, fine]), truncation_psi=TRUNCATION, train=False)
            styles = jnp.where(is_coarse(jnp.arange(STYLES))[:, None], *jnp.split(both, 2))
            patch = mock.patch.object(package.ops, "upsample2d", upsample)
            with patch if upsample else nullcontext():
                return synthesis(styles, noise_mode="const")

    return FlaxMixer()


def build(flip=True, built_in_bias=1.0, stored_rate=RATE, **changes):
    import jax

    reference = make_reference()
    variables = jax.tree.map(
        lambda value: jax.numpy.array(torch.as_tensor(value).detach().numpy()),
        converted(reference, flip, built_in_bias, stored_rate),
    )
    inputs = normal(IMAGES, STYLE), normal(IMAGES, STYLE, seed=2)
    return Case(reference, make_candidate(**changes).bind(variables), inputs, call_torch, cand_call)


def clean_port():
    return build()


def clean_rate_folded_into_the_mapping():
    """Its weights are stored a hundred times smaller, and are not scaled down as it runs."""
    return build(stored_rate=1.0, rate=1.0)


def upsampling_kernels_not_flipped():
    """The reference's transposed convolution turns its kernel round, and the port's does not."""
    return build(flip=False).expect(UPSAMPLING, ["weight-permuted", "weight-transposed"])


def style_biases_copied_as_they_are():
    """The reference's start at 1. The port's start at 0, and it adds the 1 as it runs."""
    places = [f"{path}.LinearLayer_0" for path in CONVOLUTIONS + TO_RGB]
    return build(built_in_bias=0.0).expect(places, ["offset", "weight-differs"])


def mapping_rate_ten_times_too_large():
    return build(rate=0.1).expect(MAPPING, ["scale"])


def noise_switched_off():
    return build(use_noise=False).expect(CONVOLUTIONS, ["missing-op"])


def crossover_one_style_late():
    """So the first code gives the style that the middle block's image and the next layer read."""
    readers = [TO_RGB[1], CONVOLUTIONS[3]]
    places = ["", "synthesis", *readers, *(f"{path}.LinearLayer_0" for path in readers)]
    case = build(is_coarse=lambda index: index <= CROSSOVER)
    return case.expect(places, ["shift", "wrong-op", "mask"])


def image_enlarged_by_a_bilinear_resize():
    """It is the reference's filter except at the border, where the reference reads zeros."""
    import jax

    def resized(image, f, up):
        count, height, width, channels = image.shape
        return jax.image.resize(image, (count, up * height, up * width, channels), "bilinear")

    return build(upsample=resized).expect(BLOCKS[1:] + TO_RGB[1:], ["padding", "wrong-op"])


BUILDERS = [
    clean_port,
    clean_rate_folded_into_the_mapping,
    upsampling_kernels_not_flipped,
    style_biases_copied_as_they_are,
    mapping_rate_ten_times_too_large,
    noise_switched_off,
    crossover_one_style_late,
    image_enlarged_by_a_bilinear_resize,
]
