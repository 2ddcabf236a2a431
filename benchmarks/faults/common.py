"""Models, inputs and steps that several families use."""

from __future__ import annotations

import numpy as np
import torch
import transformers

# The most frequent tokens are enough, and keep the output layer cheap.
VOCABULARY = 1024
# Ids below this are special in one vocabulary or another.
FIRST_WORD = 20


def pretrained(architecture: str, name: str, **config):
    """A transformers model in float32, cut down by `config`."""
    # Cutting leaves weights unused, which transformers would list at length.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loader = getattr(transformers, architecture)
    return loader.from_pretrained(name, dtype=torch.float32, **config).eval()


def language_model(architecture: str, name: str, **config):
    model = pretrained(architecture, name, **config)
    model.resize_token_embeddings(VOCABULARY)
    return model


def tokens(lengths, *, pad=0, left=False, seed=0):
    """Settings for a padded batch of seeded tokens. With `pad=None`, words fill the padding."""
    lengths = np.array(lengths)
    real = np.arange(lengths.max()) < lengths[:, None]
    if left:
        real = real[:, ::-1].copy()
    ids = np.random.default_rng(seed).integers(FIRST_WORD, VOCABULARY, real.shape)
    if pad is not None:
        ids[~real] = pad
    return {"inputs": (ids, real.astype(np.int64)), "mask": None if real.all() else real}


def cast(dtype):
    """A step that casts parameters and leaves buffers alone, as loading with a dtype does."""

    def step(model):
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)

    return step


BF16 = cast(torch.bfloat16)
FP16 = cast(torch.float16)


def change(name, function):
    """A step that replaces a parameter's or buffer's values with a function of them."""

    def step(module):
        tensor = getattr(module, name)
        tensor.data = function(tensor.data.clone()).contiguous()

    return step


def rewrite(name, function):
    """`change`, for a Keras variable."""
    return lambda layer: getattr(layer, name).assign(function(getattr(layer, name).numpy()))


def forget_statistics(keras_norm):
    rewrite("moving_mean", np.zeros_like)(keras_norm)
    rewrite("moving_variance", np.ones_like)(keras_norm)


def assign(name, value):
    """A step that sets one attribute."""
    return lambda module: setattr(module, name, value)


def train(module):
    module.train()
