"""The parts of a pipeline of diffusers', each run alone. They are given the pipeline's inputs."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
import torch

from ...outputs import values_in

# As many as a real run takes. Clipping, and the choice of timesteps, may show in none of the first.
SCHEDULER_STEPS = 20
_LATENTS = (2, 4, 4, 4)
_SIDE = 32


def every_step(scheduler: Any, settings: Mapping[str, Any], _: Any) -> dict[str, Any]:
    """Of a new scheduler like this one, with noise in the place of a model's predictions."""
    fresh = type(scheduler).from_config(scheduler.config, **settings)
    fresh.set_timesteps(SCHEDULER_STEPS)
    draws = np.random.RandomState(0)
    sample = _noise(draws, _LATENTS) * getattr(fresh, "init_noise_sigma", 1)
    samples = []
    for timestep in fresh.timesteps:
        if hasattr(fresh, "scale_model_input"):  # some schedulers warn if it is not called
            fresh.scale_model_input(sample, timestep)
        sample = fresh.step(_noise(draws, _LATENTS), timestep, sample).prev_sample
        samples.append(sample)
    return {"timesteps": fresh.timesteps, "samples": torch.stack(samples)}


def encoded_text(encoder: Any, tokenizer: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """With its pooled output, which some pipelines read and others do not."""
    ids = tokenizer(inputs["prompt"], padding=True, truncation=True, return_tensors="pt").input_ids
    return values_in(dict(encoder(ids.to(encoder.device), return_dict=True)))


def encoded_picture(autoencoder: Any, _: Any) -> dict[str, Any]:
    """A pipeline from text only decodes."""
    shape = (1, autoencoder.config.in_channels, _SIDE, _SIDE)
    picture = _noise(np.random.RandomState(0), shape).to(autoencoder.device, autoencoder.dtype)
    encoded = autoencoder.encode(picture)[0]
    return {"latents": encoded if torch.is_tensor(encoded) else encoded.parameters}


def _noise(draws: np.random.RandomState, shape: tuple[int, ...]) -> Any:
    return torch.from_numpy(draws.standard_normal(shape).astype("float32"))
