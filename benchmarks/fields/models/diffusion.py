"""An autoencoder alone, and a whole pipeline from text to pictures."""

from __future__ import annotations

from pathlib import Path

import diffusers
import transformers

from benchmarks.fields.models import vocabularies
from benchmarks.fields.models.common import SIZES, jittered, save, special_ids


def tiny_autoencoder(**settings):
    model = diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        sample_size=16,
        **settings,
    )
    return jittered(model)


def autoencoder(folder: Path) -> None:
    save(folder, tiny_autoencoder(scaling_factor=0.3611, shift_factor=0.1159))


def stable_diffusion(folder: Path) -> None:
    tokenizer = transformers.CLIPTokenizer(
        **vocabularies.suffix_bpe("<|startoftext|>", "<|endoftext|>"), model_max_length=24
    )
    text_config = transformers.CLIPTextConfig(
        **SIZES | {"num_hidden_layers": 1},
        **special_ids(tokenizer),
        vocab_size=len(tokenizer),
        max_position_embeddings=24,
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=text_config.hidden_size,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    scheduler = diffusers.DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
    )
    pipeline = diffusers.StableDiffusionPipeline(
        vae=tiny_autoencoder(),
        text_encoder=jittered(transformers.CLIPTextModel(text_config)),
        tokenizer=tokenizer,
        unet=jittered(unet),
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    save(folder, pipeline)
