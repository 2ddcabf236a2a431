"""What users do with an autoencoder, and with a pipeline from text to pictures."""

from __future__ import annotations

from pathlib import Path

import diffusers
import torch
from diffusers.image_processor import VaeImageProcessor

from benchmarks.fields.oracle.effects import Results
from benchmarks.fields.oracle.samples import LONG_TEXT, PROMPTS, noise, picture
from benchmarks.fields.oracle.tokenizing import use_tokenizer

FEW_STEPS = {"num_inference_steps": 2, "output_type": "np"}


def use_autoencoder(folder: Path) -> Results:
    autoencoder = diffusers.AutoModel.from_pretrained(str(folder))
    config = autoencoder.config
    yield from _coding(autoencoder)

    # From here on, what the pipelines of SDXL and Flux do with its config.
    processor = VaeImageProcessor(vae_scale_factor=2 ** (len(config.block_out_channels) - 1))
    latents = autoencoder.encode(processor.preprocess(picture(21, 19))).latent_dist.sample()
    if config.latents_mean is not None:
        latents = latents - torch.tensor(config.latents_mean).view(1, -1, 1, 1)
    if config.latents_std is not None:
        latents = latents / torch.tensor(config.latents_std).view(1, -1, 1, 1)
    if config.shift_factor is not None:
        latents = latents - config.shift_factor
    yield "latents for a pipeline", latents * config.scaling_factor

    precision = torch.float32 if config.force_upcast else torch.float16
    decoded = autoencoder.to(precision).decode(latents.to(precision))
    yield "decoding in a pipeline of half precision", decoded


def use_text_to_image(folder: Path) -> Results:
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    yield "pipeline", pipeline(PROMPTS[0], **FEW_STEPS)
    wide = {"height": 16, "width": 24, "negative_prompt": PROMPTS[:2], "eta": 0.5}
    yield "pipeline, a batch", pipeline([PROMPTS[2], LONG_TEXT], **wide, **FEW_STEPS)
    # A loop of one's own loads the scheduler alone, without the pipeline's corrections.
    scheduler = type(pipeline.scheduler).from_pretrained(folder, subfolder="scheduler")
    yield from use_scheduler(scheduler)
    ids = pipeline.tokenizer(PROMPTS, padding=True, return_tensors="pt")
    yield "text encoder", pipeline.text_encoder(**ids)
    yield from use_tokenizer(pipeline.tokenizer)

    editor = diffusers.AutoPipelineForImage2Image.from_pipe(pipeline)
    editor.set_progress_bar_config(disable=True)
    yield "picture to picture", editor(PROMPTS[0], picture(22, 18), strength=0.6, **FEW_STEPS)
    yield from _coding(pipeline.vae)


def use_scheduler(scheduler) -> Results:
    """As many steps as a real run takes, with noise in place of a model."""
    scheduler.set_timesteps(20)
    yield "timesteps", scheduler.timesteps
    sample = noise(2, 4, 4, 4) * scheduler.init_noise_sigma
    samples = []
    for step, timestep in enumerate(scheduler.timesteps, start=1):
        prediction = noise(*sample.shape, seed=step)
        sample = scheduler.step(prediction, timestep, sample).prev_sample
        samples.append(sample)
    yield "scheduler", samples


def _coding(autoencoder) -> Results:
    for shape in [(2, 3, 16, 16), (1, 3, 13, 21)]:
        latents = autoencoder.encode(noise(*shape)).latent_dist
        yield f"encoding {shape}", [latents.mean, latents.std]
        yield f"decoding {shape}", autoencoder.decode(latents.mean)
    autoencoder.enable_tiling()
    latents = autoencoder.encode(noise(1, 3, 16, 24)).latent_dist.mean
    yield "coding in tiles", [latents, autoencoder.decode(latents)]
    autoencoder.disable_tiling()
