"""Writes the models of the pairs into the current folder, or builds them for a `py:` spec."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fixtures import folders

WIDTH = 16


def decoders(kind: str = "llama", **settings: Any) -> None:
    """The folders `a` and `b`, each with a tokenizer."""
    folders.twins(folders.decoder(kind, num_hidden_layers=2, **settings), folders.byte_tokenizer())


def bert_and_graph(**changes: Any) -> None:
    """The folder `a`, and `b.onnx`, which is exported with `changes` to its config."""
    folders.saved("a", folders.bert())
    outputs = ["last_hidden_state", "pooler_output"]
    port = folders.bert(**changes)
    folders.exported("b.onnx", port, lambda output: output[:2], folders.BERT_INPUTS, outputs)


def decoder_and_quantised(**changes: Any) -> None:
    """The folder `a`, and `b` in mlx-lm's 4 bits, with `changes` to its config."""
    from mlx_lm import convert

    sizes = {"hidden_size": 64, "intermediate_size": 64}  # MLX quantises groups of 32 or more
    folders.saved("a", folders.decoder(**sizes), folders.byte_tokenizer())
    convert("a", "b", quantize=True, q_group_size=32, q_bits=4, dtype="float32")
    folders.edit("b/config.json", **changes)


def features() -> np.ndarray:
    return np.random.default_rng(0).normal(size=(2, 7, WIDTH)).astype(np.float32)


def features_file() -> Path:
    path = Path("features.npy")
    np.save(path, features())
    return path


def torch_block() -> nn.Module:
    def build(width: int) -> nn.Module:
        layers = [nn.Linear(width, 24), nn.LayerNorm(24), nn.GELU(), nn.Linear(24, 8)]
        return nn.Sequential(*layers)

    return folders.trained(build, WIDTH)


def _weights() -> list[np.ndarray]:
    """Those of `torch_block`, with each matrix as Keras and Flax lay it out."""
    return [weight.detach().numpy().T for weight in torch_block().parameters()]


def keras_block(epsilon: float = 1e-5) -> Any:
    import keras

    layers = [
        keras.Input((None, WIDTH)),
        keras.layers.Dense(24, name="up"),
        keras.layers.LayerNormalization(epsilon=epsilon, name="norm"),
        keras.layers.Activation("gelu", name="act"),
        keras.layers.Dense(8, name="down"),
    ]
    model = keras.Sequential(layers, name="block")
    model.set_weights(_weights())
    return model


def flax_block(approximate: bool = False) -> Any:
    import flax.linen as linen
    import jax.numpy as jnp

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.Dense(24, name="up")(x)
            x = linen.LayerNorm(epsilon=1e-5, name="norm")(x)
            return linen.Dense(8, name="down")(linen.gelu(x, approximate=approximate))

    up, up_bias, scale, bias, down, down_bias = map(jnp.asarray, _weights())
    weights = {
        "up": {"kernel": up, "bias": up_bias},
        "norm": {"scale": scale, "bias": bias},
        "down": {"kernel": down, "bias": down_bias},
    }
    return Block().bind({"params": weights})


def token_ids() -> torch.Tensor:
    return torch.arange(5, 29).reshape(2, 12)


def logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(ids).logits
