"""The models that the product is developed on, each with its use."""

from __future__ import annotations

from functools import partial

from benchmarks.fields.models import audio, diffusion, text, vision
from benchmarks.fields.models.common import POSITIONS, Model
from benchmarks.fields.oracle.audio import use_ctc_model, use_whisper
from benchmarks.fields.oracle.diffusion import use_autoencoder, use_text_to_image
from benchmarks.fields.oracle.text import use_language_model, use_text_classifier, use_translator
from benchmarks.fields.oracle.vision import use_image_classifier, use_vision_language_model

# A model with a table of positions takes no input that is longer than the table.
MODELS = [
    Model("llama", text.llama, use_language_model),
    Model("mistral", text.mistral, use_language_model),
    Model("gpt2", text.gpt2, partial(use_language_model, longest=POSITIONS)),
    Model("t5", text.t5, use_translator),
    Model("bert", text.bert, partial(use_text_classifier, longest=POSITIONS)),
    Model("vit", vision.vit, use_image_classifier),
    Model("llava", vision.llava, use_vision_language_model),
    Model("whisper", audio.whisper, use_whisper),
    Model("wav2vec2", audio.wav2vec2, use_ctc_model),
    Model("autoencoder", diffusion.autoencoder, use_autoencoder),
    Model("stable-diffusion", diffusion.stable_diffusion, use_text_to_image),
]
