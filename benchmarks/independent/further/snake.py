"""A small random audio decoder: SNAC against the DAC of transformers.

SNAC computes each kernel from a direction and a gain, and its Snake is TorchScript. The port holds
folded kernels. SNAC also adds a frame after an odd stride, which the port has to be told to do.
"""

import numpy as np
import torch

from benchmarks.independent.calls import as_torch, call_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import library, loaded, normal, randomise, renamed, swap

LATENT, WIDTH, FRAMES = 16, 32, 48
STRIDES = (3, 2)
HOP = 6
DIRECTION, GAIN = "parametrizations.weight.original1", "parametrizations.weight.original0"
NAMES = {
    r"^model\.0\.": "conv1.",
    r"^model\.1\.block\.": "block.0.",
    r"^model\.2\.block\.": "block.1.",
    r"^model\.3\.": "snake1.",
    r"^model\.4\.": "conv2.",
    r"\.block\.0\.": ".snake1.",
    r"\.block\.1\.": ".conv1.",
    r"\.block\.2\.": ".snake2.",
    r"\.block\.3\.": ".conv2.",
    r"^(block\.\d)\.0\.": r"\1.snake1.",
    r"^(block\.\d)\.1\.": r"\1.conv_t1.",
    r"^(block\.\d)\.2\.": r"\1.res_unit1.",
    r"^(block\.\d)\.3\.": r"\1.res_unit2.",
    r"^(block\.\d)\.4\.": r"\1.res_unit3.",
}


def cand_call(model, latents):
    """The audio is cut or filled to the length that the frames stand for, as codecs do."""
    audio = call_torch(model, latents)
    return torch.nn.functional.pad(audio, (0, FRAMES * HOP - audio.shape[-1]))


def cand_call_in_a_bucket(model, latents):
    return cand_call(model, torch.nn.functional.pad(as_torch(latents, model), (0, 3)))


def make_reference():
    decoder = library("snac.layers").Decoder(
        LATENT, WIDTH, STRIDES, noise=False, depthwise=False, attn_window_size=None
    )
    randomise(decoder)
    random = np.random.default_rng(2)
    for name, weight in decoder.named_parameters():
        if name.endswith("alpha"):  # Snake divides by it
            weight.data.copy_(torch.tensor(random.uniform(0.5, 1.5, weight.shape)))
        if name.endswith(GAIN):  # small, so that the last tanh does not saturate
            weight.data.copy_(torch.tensor(random.uniform(0.3, 0.7, weight.shape)))
    return decoder


def folded(direction, gain, axes=(1, 2)):
    return gain * direction / torch.linalg.vector_norm(direction, dim=axes, keepdim=True)


def converted(reference):
    state = renamed(reference.state_dict(), NAMES)
    layers = [key.removesuffix(GAIN) for key in state if key.endswith(GAIN)]
    for layer in layers:
        state[layer + "weight"] = folded(state.pop(layer + DIRECTION), state.pop(layer + GAIN))
    return state


def build(skip=None):
    from transformers.models.dac.modeling_dac import DacConfig, DacDecoder

    reference = make_reference()
    config = DacConfig(
        encoder_hidden_size=LATENT // 4,
        decoder_hidden_size=WIDTH,
        downsampling_ratios=STRIDES[::-1],
    )
    candidate = loaded(DacDecoder(config), converted(reference), skip)
    candidate.block[0].conv_t1.output_padding = (1,)
    return Case(reference, candidate, (normal(2, LATENT, FRAMES),), call_torch, cand_call)


def clean_port():
    return build()


def clean_padded_to_a_bucket():
    """The port runs on three frames more. The samples that they can reach are not compared."""
    case = build()
    case.cand_call = cand_call_in_a_bucket
    case.mask = np.zeros((2, 1, FRAMES * HOP), bool)
    case.mask[..., :140] = True
    return case


def output_padding_left_out():
    """From the first upsampling on, the port is a frame short."""
    case = build()
    case.candidate.block[0].conv_t1.output_padding = (0,)
    return case.expect(["block.0.conv_t1"], ["shape", "padding"])


def alpha_not_loaded():
    place = "block.1.res_unit2.snake2"
    return build(skip=place).expect([place, f"{place}.alpha"], ["weight-differs"])


def alphas_exchanged():
    case = build()
    unit = case.candidate.block[0].res_unit3
    swap(unit.snake1, unit.snake2)
    snakes = ["block.0.res_unit3.snake1", "block.0.res_unit3.snake2"]
    alphas = [f"{snake}.alpha" for snake in snakes]
    return case.expect(snakes + alphas, ["weight-permuted"])


def norm_over_output_channels():
    """A transposed convolution has its input channels first, and its weight norm is by those."""
    case = build()
    state = renamed(case.reference.state_dict(), NAMES)
    places = ["block.0.conv_t1", "block.1.conv_t1"]
    for place in places:
        kernel = folded(state[f"{place}.{DIRECTION}"], state[f"{place}.{GAIN}"], axes=(0, 2))
        case.candidate.get_submodule(place).weight.data = kernel
    return case.expect(places, ["weight-differs"])


def dilation_doubles():
    """The dilations go 1, 3, 6, where they should go 1, 3, 9."""
    case = build()
    for block in case.candidate.block:
        block.res_unit3.conv1.dilation = (6,)
        block.res_unit3.conv1.padding = (18,)
    return case.expect(["block.0.res_unit3.conv1", "block.1.res_unit3.conv1"], ["shift"])


def sine_not_squared():
    case = build()
    snake_class = type(case.candidate.snake1)

    class PlainSine(snake_class):
        def forward(self, signal):
            return signal + torch.sin(self.alpha * signal) / (self.alpha + 1e-9)

    places = []
    for name, module in case.candidate.named_modules():
        if type(module) is snake_class:
            rewrite(module, PlainSine)
            places.append(name)
    return case.expect(places, ["activation", "missing-op"])


BUILDERS = [
    clean_port,
    clean_padded_to_a_bucket,
    output_padding_left_out,
    alpha_not_loaded,
    alphas_exchanged,
    norm_over_output_channels,
    dilation_doubles,
    sine_not_squared,
]
