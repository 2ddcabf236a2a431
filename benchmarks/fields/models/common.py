"""What a model of the benchmark is, and the sizes and weights that all of them share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
POSITIONS = 64
END_RATE = 0.3


@dataclass(frozen=True)
class Model:
    """`build` writes the folder. `use` is the oracle's: it yields each result under a name."""

    name: str
    build: Callable[[Path], None]
    use: Callable[[Path], Iterable[tuple[str, object]]]
    # Additions to BY_NAME and NEIGHBOURS in choices.py, for this model alone.
    choices: Mapping[str, list] = field(default_factory=dict)
    neighbours: Mapping[str, str] = field(default_factory=dict)


@torch.no_grad()
def jittered(model):
    """The model with no bias or scale at its default, and with attention far from uniform."""
    for weight in model.parameters():
        spread = 0.1
        if weight.ndim > 1:
            spread = 1 / math.sqrt(weight[0].numel())
        weight += spread * torch.randn_like(weight)
    return model.eval()


@torch.no_grad()
def favour_ends(model, end_ids: list[int], inputs: dict | None = None) -> None:
    """Raise the end tokens until they lead at some steps, so that rows stop at different times."""
    if inputs is None:
        inputs = {"input_ids": torch.randint(5, 100, (16, 6))}
    head = model.get_output_embeddings()
    seen = []
    hook = head.register_forward_pre_hook(lambda _, args: seen.append(args[0][:, -1]))
    model.generate(**inputs)
    hook.remove()
    states = torch.cat(seen)
    logits = head(states)
    usual_state = states.mean(0)
    for end_id in end_ids:
        behind = logits.max(-1).values - logits[:, end_id]
        lift = behind.quantile(END_RATE / len(end_ids))
        head.weight[end_id] += lift * usual_state / usual_state.square().sum()


def labelled(*labels: str) -> dict:
    return {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
    }


def special_ids(tokenizer) -> dict:
    return {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }


def save(folder: Path, *parts) -> None:
    for part in parts:
        part.save_pretrained(folder)
