"""A decoder with a tokenizer. The recording was made from it, so it may not change.

The environment variable FAULT plants a fault in the port, and NO_REFERENCE hides the reference.
"""

import json
import os
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers as tf

import pytest_parity

LETTERS = ["<pad>", "<unk>", " ", *"abcdefghilmnorstu"]


def numbers(shape, start):
    """The same bits on every machine."""
    steps = np.arange(int(np.prod(shape)), dtype="int64") + start
    whole = (steps * steps * 3701 + steps * start * 1103) % 9973 - 4986
    return torch.from_numpy((whole / 8192).astype("float32").reshape(shape))


def saved(folder, fault):
    config = tf.MistralConfig(
        vocab_size=32,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=10,
        sliding_window=None if fault == "window" else 12,
        hidden_act="gelu" if fault == "activation" else "silu",
    )
    model = tf.MistralForCausalLM(config)
    for start, weight in enumerate(model.parameters(), 3):
        weight.data = numbers(tuple(weight.shape), start)
    if fault == "weight":
        model.model.embed_tokens.weight.data[25] = 0
    if fault == "generation":
        model.generation_config.eos_token_id = 5
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: n for n, each in enumerate(LETTERS)}, [], unk_token="<unk>")
    )
    side = "left" if fault == "padding side" else "right"
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=core, padding_side=side)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    Path(folder, "labels.json").write_text(json.dumps(["no" if fault == "file" else "yes"]))
    return pytest_parity.load(f"hf:{folder}")


def reference():
    if os.environ.get("NO_REFERENCE"):
        raise RuntimeError("the reference was loaded")
    return saved("original", None)


def port():
    return saved("port", os.environ.get("FAULT"))
