"""A small Tacotron2, teacher-forced for a few frames: torch against Keras, and the reverse.

There are no pretrained weights for it, so they are seeded, with none at its default.
"""

from functools import cache
from pathlib import Path

import numpy as np
import torch

from benchmarks.faults.common import assign, change, forget_statistics, rewrite
from benchmarks.faults.planting import Edit, Family, bug
from fixtures import tacotron2
from fixtures.tacotron2 import SMALL, torch_model

FOLDER = Path(tacotron2.__file__).parent


@cache
def in_torch():
    return torch_model.build(SMALL)


@cache
def in_keras():
    from fixtures.tacotron2 import keras_model
    from pytest_parity import transfer

    model = keras_model.build(SMALL)
    transfer(in_torch(), model)
    return model


def to_keras(module, weights):
    model = module.build(SMALL)
    model.set_weights(weights)
    return model


def to_torch(module, weights):
    model = module.Tacotron2(SMALL)
    model.load_state_dict(weights)
    return model.eval()


def batch(rows, tokens, frames, seed=0):
    return {"inputs": tacotron2.batch(SMALL, rows=rows, tokens=tokens, frames=frames, seed=seed)}


def call(model, tokens, targets):
    return model(tokens, targets)["refined"]


family = Family(
    "tacotron2",
    reference=in_torch,
    weights=lambda: in_keras().get_weights(),
    source=FOLDER / "keras_model.py",
    convert=to_keras,
    ref_call=call,
    cand_call=call,
    **batch(2, 9, 4),
)
TO_TORCH = {
    "reference": in_keras,
    "weights": lambda: in_torch().state_dict(),
    "source": FOLDER / "torch_model.py",
    "convert": to_torch,
}


def case(name, *parts, **options):
    # An edited copy must not take the real class's place in Keras's registry.
    return family.case(name, Edit("@serializable\n", ""), *parts, **options)


def cell_gate_second(values):
    """TensorFlow 1's order of gates: input, cell, forget, output."""
    i, f, c, o = np.split(values, 4, axis=-1)
    return np.concatenate([i, c, f, o], axis=-1)


def first_bias_only(cell):
    cell.bias.assign(in_torch().decoder.decoder_rnn.bias_ih.detach().numpy())


def activation(attribute, name):
    def step(layer):
        import keras

        setattr(layer, attribute, keras.activations.get(name))

    return step


def ignore_eval(dropout):
    class AlwaysOn(type(dropout)):
        def call(self, inputs, training=False):
            return super().call(inputs, training=True)

    dropout.__class__ = AlwaysOn
    dropout.seed_generator.state.assign([0, 0])  # Keras drew it at random


def copy_forward_direction(both):
    both.backward_layer.set_weights(both.forward_layer.get_weights())


GATES = [rewrite(name, cell_gate_second) for name in ("kernel", "recurrent_kernel", "bias")]
KERAS_EPSILON = ("norm-epsilon", ".", assign("epsilon", 1e-3))
HARD_SIGMOID = ("activation", ".", activation("recurrent_activation", "hard_sigmoid"))

CASES = [
    case("correct"),
    case("correct-square-batch", batch(3, 3, 3, seed=1)),
    case("correct-longer", batch(1, 14, 10, seed=2)),
    family.case("correct-keras-to-torch", TO_TORCH),
    case(
        "keras-epsilon-in-encoder",
        bug(*KERAS_EPSILON, at=[f"text_encoder.block_{i}.norm" for i in range(3)]),
    ),
    case(
        "statistics-lost", bug("buffer-differs", ".", forget_statistics, at="refiner.block_3.norm")
    ),
    case(
        "gate-order", bug("weight-permuted", ".", *GATES, at="mel_decoder.query_cell"), quick=True
    ),
    case(
        "one-bias-dropped",
        bug("weight-differs offset", ".", first_bias_only, at="mel_decoder.output_cell"),
    ),
    case("hard-sigmoid", bug(*HARD_SIGMOID, at="mel_decoder.output_cell")),
    case(
        "backward-has-forward-weights",
        bug(
            "weight-differs",
            ". backward_lstm backward_lstm.lstm_cell",
            copy_forward_direction,
            at="text_encoder.bilstm",
        ),
    ),
    case(
        "dropout-ignores-eval",
        bug("training-mode", ".", ignore_eval, at="mel_decoder.bottleneck.second_dropout"),
    ),
    case(
        "causal-padding", bug("shift", ".", assign("padding", "causal"), at="refiner.block_1.conv")
    ),
    case(
        "tanh-after-last-block",
        bug(
            "extra-op activation",
            ".",
            activation("activation", "tanh"),
            at="refiner.block_4.activation",
        ),
    ),
    case(
        "history-channels-swapped",
        bug(
            "layout",
            "mel_decoder.attend mel_decoder.attend.history_filters",
            Edit("[previous, total]", "[total, previous]"),
        ),
    ),
    case(
        "context-before-state",
        bug(
            "layout",
            "mel_decoder mel_decoder.to_mel",
            Edit("concatenate([x, context]", "concatenate([context, x]"),
        ),
    ),
    case(
        "alignments-never-summed",
        bug(
            "missing-op",
            "mel_decoder mel_decoder.output_cell mel_decoder.attend",
            Edit("total + alignment", "alignment"),
        ),
    ),
    case("no-postnet-residual", bug("missing-op", ".", Edit("mel + self.refiner", "self.refiner"))),
    case(
        "in-loop-and-after",
        bug(*HARD_SIGMOID, at="mel_decoder.query_cell"),
        bug(*KERAS_EPSILON, at="refiner.block_2.norm"),
    ),
    family.case(
        "keras-to-torch+epsilon",
        TO_TORCH,
        bug("norm-epsilon", ".", assign("eps", 1e-3), at="postnet.convolutions.1.1"),
    ),
    family.case(
        "keras-to-torch+transposed",
        TO_TORCH,
        bug("weight-transposed", ".", change("weight", torch.t), at="decoder.prenet.fc2"),
    ),
]
