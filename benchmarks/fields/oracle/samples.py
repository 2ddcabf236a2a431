"""The texts, chats, pictures and sounds that every folder is given."""

from __future__ import annotations

import numpy as np
import torch
from PIL import Image

RATE = 16_000
# Twice the longest table of positions, so it is also past one that was doubled.
LONG = 140
# Past the window of 4,096 that several architectures have when their config names none.
VERY_LONG = 4200

PROMPTS = [
    "the cat sat on it",
    "Here",
    "It was not 42, and here is",
    "to sing",
    "Of cats",
    "in the end",
    "Why?",
    "a b c d",
]
LONG_TEXT = "The cat sat on it, and it was not here in the evening. " * 6
TEXTS = [
    *PROMPTS,
    "",
    " ",
    " leading and trailing ",
    "    indented, and ending in spaces    ",
    "\n\n\tafter blank lines",
    "two  spaces,   three\tand a tab\nand\r\n\nlines\n",
    "UPPER Title mIxEd",
    "café naïve Ångström e\u0301 ß İ",
    "\ufb01ne \uff21\uff22 ① ½ x² \u212b",
    "中文 中a中 日本語 한국어 русский العربية",
    "emoji 🙂🙂 👩\u200d💻",
    "0 12 345 6789 3.14159 1,000,000 a1b2",
    "don't it's we're I've I'm he'll she'd IT'S",
    "spaced , marks . here ! and ? do n't it 's",
    "(a) [b] {c} <d> a-b a_b a/b #tag ##ing @you $5 ... --> |",
    "nul\x00 bell\x07 soft\xadhyphen no\xa0break zero\u200bwidth \ufffd",
    "▁marked Ġpieces</w> <0x41>",
    *("a" * length for length in (30, 75, 150, 300)),
    LONG_TEXT,
]
CHATS = [
    [{"role": "user", "content": "Where is the cat?"}],
    [
        {"role": "system", "content": " Be brief. "},
        {"role": "user", "content": "  Where is the cat?\n"},
        {"role": "assistant", "content": " It is here. "},
        {"role": "user", "content": "And now?"},
    ],
]


def noise(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_ids(vocabulary_size: int, rows: int, length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary_size, (rows, length), generator=generator)


def picture(width: int, height: int, mode: str = "RGB") -> Image.Image:
    generator = np.random.default_rng([width, height])
    pixels = generator.integers(0, 256, (height, width, 4), dtype=np.uint8)
    return Image.fromarray(pixels).convert(mode)


def pictures() -> list[Image.Image]:
    """Smaller and larger than a model takes, and wider and taller."""
    return [picture(*size) for size in [(16, 16), (32, 32), (70, 45), (23, 51), (9, 7)]]


def sound(seconds: float, loudness: float = 0.3) -> np.ndarray:
    """A rising tone in noise, off centre so that normalising it shows."""
    time = np.arange(int(seconds * RATE)) / RATE
    tone = np.sin(2 * np.pi * (200 + 900 * time / seconds) * time)
    hiss = np.random.default_rng(len(time)).normal(size=len(time))
    return (loudness * (tone + 0.3 * hiss + 0.1)).astype(np.float32)


def sounds() -> list[np.ndarray]:
    return [sound(0.9), sound(0.35, loudness=0.002), sound(0.6, loudness=0.7)]
