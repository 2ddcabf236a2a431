"""Text, pictures and speech to give a model that comes with no inputs."""

from __future__ import annotations

import wave
from pathlib import Path

import numpy as np

from ..core.tensors import Array

TEXTS = (
    "The morning train left the station at 6:40, before the sun came up over the hills, and nobody "
    "on board had remembered to bring an umbrella, a map or anything to read.",
    "Could you open the window, please? It's been far too warm in here since Tuesday, and the "
    "plants on the second shelf are starting to look rather sorry for themselves.",
)
PROMPT = "The morning train left the station at 6:40"
# "Thank you very much", as eSpeak NG says it: mono, 16 kHz, 16 bits.
SPEECH = Path(__file__).with_name("speech.wav")
SHAPES = 12


def speech(row: int) -> Array:
    with wave.open(str(SPEECH)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    return np.asarray(np.roll(samples, row * len(samples) // 3), np.float32)


def speech_of_length(row: int, times: float) -> Array:
    """Cut short, or said again."""
    once = speech(row)
    return np.resize(once, int(len(once) * times))


def picture(row: int, height: int = 240, width: int = 320, grain: float = 0.03) -> Array:
    """Discs on a sky, with the edges, flat areas and grain of a photograph. Channels are last."""
    random = np.random.default_rng(row)
    y, x = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    image = y[..., None] * random.random(3) + (1 - y[..., None]) * random.random(3)
    for top, left, radius, *colour in random.random((SHAPES, 6)):
        image[np.hypot(y - top, x - left) < radius / 4] = colour
    grainy = image + random.normal(0, grain, image.shape)
    return np.asarray(255 * grainy.clip(0, 1), np.uint8)
