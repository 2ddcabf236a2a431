"""Faults in state-space and recurrent models."""

import torch
from torch import nn
from torch.nn.utils import rnn

from benchmarks.hidden.case import Case, register
from benchmarks.hidden.common import (
    SPECIAL,
    VOCABULARY,
    copies,
    drop_argument,
    length_mask,
    logits,
    output,
    patch,
    real,
    sides,
    text,
    words,
)

MAMBA = SPECIAL | {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "state_size": 8,
}


@register
def mamba_pads_enter_state():
    """The mixers do not zero padded positions, so left padding runs into the state."""
    reference, candidate, correct = sides("MambaForCausalLM", MAMBA)
    for layer in candidate.backbone.layers:
        drop_argument(layer.mixer, "attention_mask")
    witness = text(12, 7, left=True)
    return Case(reference, candidate, correct, text(), witness, logits, real(witness))


@register
def mamba2_state_lost_between_chunks():
    """Each chunk of the scan starts from an empty state."""
    settings = MAMBA | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 64}
    reference, candidate, correct = sides("Mamba2ForCausalLM", settings)

    def by_chunks(self, hidden_states, **kwargs):
        chunks = hidden_states.split(settings["chunk_size"], 1)
        mask = kwargs.pop("attention_mask", None)
        masks = [None] * len(chunks) if mask is None else mask.split(settings["chunk_size"], 1)
        whole = type(self).forward
        parts = [whole(self, x, attention_mask=m, **kwargs) for x, m in zip(chunks, masks)]
        return torch.cat(parts, 1)

    for layer in candidate.backbone.layers:
        patch(layer.mixer)(by_chunks)
    return Case(reference, candidate, correct, words(), words(80), logits)


class Tagger(nn.Module):
    """A bidirectional LSTM over rows of given lengths."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.lstm = nn.LSTM(16, 16, batch_first=True, bidirectional=True)

    def forward(self, ids, lengths):
        packed = rnn.pack_padded_sequence(
            self.embedding(ids), lengths, batch_first=True, enforce_sorted=False
        )
        states = self.lstm(packed)[0]
        return rnn.pad_packed_sequence(states, batch_first=True, total_length=ids.shape[1])[0]


@register
def lstm_backward_reads_pads():
    """Rows are not packed, so the backward direction starts in the padding."""
    reference, candidate, correct = copies(Tagger())

    @patch(candidate)
    def forward(self, ids, lengths):
        real_steps = torch.arange(ids.shape[1]) < lengths[:, None]
        return self.lstm(self.embedding(ids))[0] * real_steps[..., None]

    lengths = torch.tensor([12, 7])
    mask = length_mask(lengths)
    inputs, witness = (words(8), torch.tensor([8])), (words(12, 2) * mask, lengths)
    return Case(reference, candidate, correct, inputs, witness, output, mask)


@register
def gru_initial_states_swapped():
    """The layers take their initial states in reverse order, which a state of zeros hides."""
    reference, candidate, correct = copies(nn.GRU(16, 24, num_layers=2, batch_first=True))
    candidate.register_forward_pre_hook(lambda _, args: (args[0], args[1].flip(0)))
    steps = torch.randn(1, 8, 16)
    inputs, witness = (steps, torch.zeros(2, 1, 24)), (steps, torch.randn(2, 1, 24).tanh())

    def states(model, steps, initial):
        return model(steps, initial)[0]

    return Case(reference, candidate, correct, inputs, witness, states)
