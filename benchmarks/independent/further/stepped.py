"""A small random tagger on rows of unequal length: torch's packed LSTM against Flax nnx's cells.

The reference runs two layers and both directions in one fused call, which never sees a pad. The
port scans a cell over the padded rows for each layer and direction, and has one bias for torch's
two. A place in a scan stands for all its steps.
"""

import numpy as np
import torch
from torch import nn
from torch.nn.utils import rnn

from benchmarks.independent.calls import as_torch
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, randomise, tokens

LAYERS, EMBEDDING, WIDTH = 2, 20, 16
VOCABULARY, TAGS = 60, 7
LENGTHS = (6, 11, 3, 8)
DIRECTIONS = {"forward_rnn": "", "backward_rnn": "_reverse"}  # with torch's suffix for each


class PackedTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, EMBEDDING)
        self.lstm = nn.LSTM(EMBEDDING, WIDTH, LAYERS, batch_first=True, bidirectional=True)
        self.classifier = nn.Linear(2 * WIDTH, TAGS)

    def forward(self, ids, lengths):
        words = self.embedding(ids)
        packed = rnn.pack_padded_sequence(words, lengths, batch_first=True, enforce_sorted=False)
        states, _ = self.lstm(packed)
        padded, _ = rnn.pad_packed_sequence(states, batch_first=True, total_length=ids.shape[1])
        return self.classifier(padded)


def ref_call(model, ids, real):
    return model(as_torch(ids, model), as_torch(real, model).sum(1))


def cand_call(model, ids, real):
    import jax.numpy as jnp

    return model(jnp.asarray(ids), jnp.asarray(real).sum(1))


def make_candidate(cell_name, pass_lengths):
    from flax import nnx

    rngs = nnx.Rngs(0)
    cell = getattr(nnx, cell_name)

    def both_ways(features):
        forward = nnx.RNN(cell(features, WIDTH, rngs=rngs))
        backward = nnx.RNN(cell(features, WIDTH, rngs=rngs))
        return nnx.Bidirectional(forward, backward)

    class SteppedTagger(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(VOCABULARY, EMBEDDING, rngs=rngs)
            self.layers = nnx.List([both_ways(EMBEDDING), both_ways(2 * WIDTH)])
            self.head = nnx.Linear(2 * WIDTH, TAGS, rngs=rngs)

        def __call__(self, ids, lengths):
            hidden = self.embed(ids)
            for layer in self.layers:
                hidden = layer(hidden, seq_lengths=lengths if pass_lengths else None)
            return self.head(hidden)

    return SteppedTagger()


def cells(candidate):
    """Each cell of the port, with the end of the names of its weights in torch."""
    for index, layer in enumerate(candidate.layers):
        for direction, suffix in DIRECTIONS.items():
            yield getattr(layer, direction).cell, f"l{index}{suffix}"


def fill_cell(cell, from_input, from_state, bias):
    cell.dense_i.kernel[...] = from_input.T
    cell.dense_h.kernel[...] = from_state.T
    cell.dense_h.bias[...] = bias


def fill_cell_by_gate(cell, from_input, from_state, bias):
    gates = [(cell.ii, cell.hi), (cell.if_, cell.hf), (cell.ig, cell.hg), (cell.io, cell.ho)]
    for index, (on_input, on_state) in enumerate(gates):
        rows = slice(index * WIDTH, (index + 1) * WIDTH)
        on_input.kernel[...] = from_input[rows].T
        on_state.kernel[...] = from_state[rows].T
        on_state.bias[...] = bias[rows]


def convert(reference, candidate, fill):
    import jax.numpy as jnp

    state = {key: jnp.asarray(value.numpy()) for key, value in reference.state_dict().items()}
    candidate.embed.embedding[...] = state["embedding.weight"]
    candidate.head.kernel[...] = state["classifier.weight"].T
    candidate.head.bias[...] = state["classifier.bias"]
    for cell, end in cells(candidate):
        bias = state[f"lstm.bias_ih_{end}"] + state[f"lstm.bias_hh_{end}"]
        fill(cell, state[f"lstm.weight_ih_{end}"], state[f"lstm.weight_hh_{end}"], bias)


def build(cell_name="OptimizedLSTMCell", fill=fill_cell, pass_lengths=True):
    reference = randomise(PackedTagger())
    with torch.no_grad():
        reference.embedding.weight *= EMBEDDING**0.5  # so that the words outweigh the biases
    candidate = make_candidate(cell_name, pass_lengths)
    convert(reference, candidate, fill)
    real = np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]
    ids = tokens(*real.shape, VOCABULARY) * real
    return Case(reference, candidate, (ids, real), ref_call, cand_call, real)


def down_to_cells(layers, *parts):
    """The reference is one call, so a layer or a direction is as true a place as its cell."""
    ends = ["", ".cell", *(f".cell.{part}" for part in parts)]
    places = []
    for layer in layers:
        places.append(f"layers.{layer}")
        places += [f"layers.{layer}.{way}{end}" for way in DIRECTIONS for end in ends]
    return places


def clean_port():
    return build()


def clean_a_layer_for_each_gate():
    """Each cell has eight small kernels, and none has the shape of one of the reference's."""
    return build("LSTMCell", fill_cell_by_gate)


def second_bias_lost():
    """`bias_hh` is copied, and `bias_ih` is not added to it."""
    case = build()
    for cell, end in cells(case.candidate):
        lost = getattr(case.reference.lstm, f"bias_ih_{end}").detach().numpy()
        cell.dense_h.bias[...] -= lost
    return case.expect(down_to_cells(range(LAYERS), "dense_h"), ["weight-differs", "offset"])


def gates_in_another_order():
    """Input, cell, forget and output, as Haiku has them. Flax has torch's order."""
    rows = np.arange(4 * WIDTH).reshape(4, WIDTH)[[0, 2, 1, 3]].ravel()

    def fill(cell, *weights):
        fill_cell(cell, *(weight[rows] for weight in weights))

    places = down_to_cells(range(LAYERS), "dense_i", "dense_h")
    return build(fill=fill).expect(places, ["weight-permuted"])


def directions_exchanged():
    """In the second layer, each direction has the other's weights."""
    case = build()
    forward, backward = case.candidate.layers[1].forward_rnn, case.candidate.layers[1].backward_rnn
    forward.cell, backward.cell = backward.cell, forward.cell
    return case.expect(down_to_cells([1], "dense_i", "dense_h"), ["weight-permuted"])


def hard_sigmoid_gates():
    import jax

    case = build()
    for cell, _ in cells(case.candidate):
        cell.gate_fn = jax.nn.hard_sigmoid
    return case.expect(down_to_cells(range(LAYERS)), ["activation"])


def lengths_not_passed():
    """The backward direction of a short row starts in its pads."""
    ends = ("", ".backward_rnn", ".backward_rnn.cell", ".backward_rnn.cell.dense_i")
    places = each(LAYERS, *(f"layers.{{}}{end}" for end in ends))
    return build(pass_lengths=False).expect(["", *places], ["padding", "mask"])


def backward_half_first():
    """The last layer joins its two directions the other way round."""
    import jax.numpy as jnp

    def backward_first(forward, backward):
        return jnp.concatenate([backward, forward], axis=-1)

    case = build()
    case.candidate.layers[1].merge_fn = backward_first
    return case.expect(["layers.1", "head"], ["layout", "wrong-op"])


BUILDERS = [
    clean_port,
    clean_a_layer_for_each_gate,
    second_bias_lost,
    gates_in_another_order,
    directions_exchanged,
    hard_sigmoid_gates,
    lengths_not_passed,
    backward_half_first,
]
