"""Models, inputs and edits that several families use."""

from __future__ import annotations

import copy
import types

import torch
import transformers

VOCABULARY = 512
# Ordinary words lie in this range; special and added tokens lie either side of it.
WORDS = (10, 480)
SHORT = 8

ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    # The usual 0.02 leaves attention nearly uniform at this width.
    "initializer_range": 0.15,
}
TEXT = {**ENCODER, "vocab_size": VOCABULARY}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, **SPECIAL, "num_key_value_heads": 2, "max_position_embeddings": 2048}


def sides(architecture: str, settings: dict, **fault):
    """A reference, a candidate whose config has `fault`, and a correct port, with equal weights.

    The reference runs eager attention, and both ports run SDPA where the model has it.
    """
    model_class = getattr(transformers, architecture)
    kernel = "sdpa" if model_class._supports_sdpa else "eager"

    def build(kernel, settings):
        config = model_class.config_class(**copy.deepcopy(settings), attn_implementation=kernel)
        return model_class(config).eval()

    reference = build("eager", settings)
    ports = build(kernel, settings | fault), build(kernel, settings)
    for port in ports:
        port.load_state_dict(reference.state_dict())
    return reference, *ports


def copies(model):
    """A reference, a candidate yet to be broken, and a correct port."""
    model.eval()
    return model, copy.deepcopy(model), copy.deepcopy(model)


def patch(module, name="forward"):
    """A decorator that replaces a method on this instance alone."""

    def replace(function):
        setattr(module, name, types.MethodType(function, module))

    return replace


def drop_argument(module, name):
    """Make `module` receive None for a keyword argument."""
    module.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, name: None}), with_kwargs=True
    )


def words(length=SHORT, rows=1):
    return torch.randint(*WORDS, (rows, length))


def length_mask(lengths):
    lengths = torch.as_tensor(lengths)
    return torch.arange(int(lengths.max())) < lengths[:, None]


def text(*lengths, pad=0, left=False):
    """What a tokenizer returns for texts of these lengths; by default, one short text."""
    mask = length_mask(lengths or (SHORT,))
    if left:
        mask = mask.flip(1)
    ids = words(mask.shape[1], len(mask)).masked_fill(~mask, pad)
    return {"input_ids": ids, "attention_mask": mask.long()}


def real(inputs):
    return inputs["attention_mask"].bool()


def given_mask(kwargs):
    """The attention mask of a call, or the ones that stand for it when none is passed."""
    mask = kwargs.get("attention_mask")
    return torch.ones_like(kwargs["input_ids"]) if mask is None else mask


def output(model, *args, **kwargs):
    return model(*args, **kwargs)


def logits(model, *args, **kwargs):
    return model(*args, **kwargs, use_cache=False).logits


def hidden(model, *args, **kwargs):
    return model(*args, **kwargs).last_hidden_state
