"""Faults in diffusers models."""

import diffusers
import torch
from diffusers.models.attention_processor import AttnProcessor

from benchmarks.hidden.case import Case, register
from benchmarks.hidden.common import copies, drop_argument, length_mask

BLOCKS = {"block_out_channels": (16, 16), "layers_per_block": 1, "norm_num_groups": 4}


def sample(model, *args, **kwargs):
    return model(*args, **kwargs).sample


def conditional_unets():
    unet = diffusers.UNet2DConditionModel(
        **BLOCKS,
        sample_size=8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=4,
    )
    reference, candidate, correct = copies(unet)
    # The ports keep the default, SDPA.
    reference.set_attn_processor(AttnProcessor())
    return reference, candidate, correct


def denoising_step(rows=1):
    return {
        "sample": torch.randn(rows, 4, 8, 8),
        "timestep": torch.full((rows,), 500.0),
        "encoder_hidden_states": torch.randn(rows, 6, 16),
    }


@register
def unet_timestep_truncated():
    """The timestep is cast to an integer, though Euler and Karras schedules give fractions."""
    reference, candidate, correct = conditional_unets()
    candidate.time_proj.register_forward_pre_hook(lambda _, args: (args[0].long(),))
    inputs = denoising_step()
    witness = inputs | {"timestep": torch.tensor([946.84])}
    return Case(reference, candidate, correct, inputs, witness, sample)


@register
def unet_prompt_mask_ignored():
    """Cross-attention reads the padding of the prompt."""
    reference, candidate, correct = conditional_unets()
    drop_argument(candidate, "encoder_attention_mask")
    inputs = denoising_step() | {"encoder_attention_mask": length_mask([6]).long()}
    witness = denoising_step(2) | {"encoder_attention_mask": length_mask([6, 2]).long()}
    return Case(reference, candidate, correct, inputs, witness, sample)


@register
def vae_tiles_large_images():
    """Tiling is left on, so an image above the tile size is normalised tile by tile."""
    vae = diffusers.AutoencoderKL(
        **BLOCKS,
        sample_size=32,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    reference, candidate, correct = copies(vae)
    candidate.enable_tiling()
    inputs, witness = torch.randn(1, 3, 32, 32), torch.randn(1, 3, 48, 48)
    return Case(reference, candidate, correct, inputs, witness, sample)
