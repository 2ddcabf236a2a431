import copy
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import pytest_parity
from pytest_parity import Parity
from pytest_parity.errors import UsageError

IDS = torch.tensor([[1, 5, 7], [2, 2, 9]])


class Net(nn.Module):
    def __init__(self, persistent=True):
        super().__init__()
        self.embed, self.norm = nn.Embedding(10, 8), nn.LayerNorm(8)
        self.drop, self.head = nn.Dropout(0.5), nn.Linear(8, 10)
        self.head.weight = self.embed.weight
        self.register_buffer("mean", torch.zeros(8), persistent=persistent)

    def forward(self, ids):
        return self.head(self.drop(self.norm(self.embed(ids) - self.mean)))


def fitted(persistent=True):
    torch.manual_seed(0)
    model = Net(persistent).eval()
    model.mean.normal_()
    return model


def save(model, directory):
    torch.save(model.state_dict(), f"{directory}/model.pt")


def load(directory, persistent=True):
    model = Net(persistent)
    model.load_state_dict(torch.load(f"{directory}/model.pt"))
    return model.eval()


def load_and(change):
    def loading(directory):
        model = load(directory)
        change(model)
        return model

    return loading


def roundtrip(model=None, save=save, load=load, **options):
    options.setdefault("inputs", IDS)
    return Parity().roundtrip(model or fitted(), save, load, **options)


def faults(check):
    return [(finding.reference, finding.cause) for finding in check.findings]


def test_a_faithful_reload_passes_exactly():
    check = roundtrip()
    assert check and {row.allowed.source for row in check.rows} == {"exact"}
    assert {row.path for row in check.rows} == {"", *fitted().state_dict()}


def test_a_buffer_lost_on_reload():
    check = roundtrip(fitted(persistent=False), load=lambda d: load(d, persistent=False))
    assert faults(check) == [("mean", "buffer-differs")]
    assert "non-persistent" in check.findings[0].message
    assert not check.rows[-1].ok


def test_a_save_that_changes_the_model_shows_and_is_undone():
    def clipping(model, directory):
        save(model, directory)
        model.mean.clamp_(-0.1, 0.1)

    model = fitted()
    check = roundtrip(model, clipping)
    assert faults(check) == [("mean", "buffer-differs")]
    assert "save changed the model" in check.findings[0].message
    assert torch.equal(model.mean, fitted().mean)


def test_weights_saved_in_half_precision():
    def halving(model, directory):
        save(copy.deepcopy(model).half(), directory)

    assert ("embed.weight", "precision") in faults(roundtrip(save=halving))
    assert roundtrip(save=halving, atol=0.02)


def test_another_dtype_even_with_a_tolerance():
    check = roundtrip(load=load_and(Net.double), atol=1)
    assert {finding.cause for finding in check.findings} == {"dtype"}


def test_a_tie_that_is_lost():
    def untie(model):
        model.head.weight = nn.Parameter(model.embed.weight.clone())

    check = roundtrip(load=load_and(untie))
    assert faults(check) == [("head.weight", "weight-differs")]
    assert "was tied to embed.weight, and is not tied" in " ".join(str(check).split())


def test_a_forgotten_eval():
    assert faults(roundtrip(load=load_and(Net.train))) == [(None, "training-mode")]


def test_a_setting_that_was_not_saved_is_named():
    model = fitted()
    model.norm.eps = 1e-3
    assert "norm: eps was 0.001, and is 1e-05" in roundtrip(model).findings[0].message


def test_a_weight_on_one_side_only():
    dropping = load_and(lambda model: setattr(model.norm, "bias", None))
    (finding,) = roundtrip(load=dropping).findings
    assert (finding.reference, finding.candidate) == ("norm.bias", None)
    assert roundtrip(load=dropping, ignore="norm.bias").notes == ("1 ignored: norm.bias",)


def test_with_no_inputs_only_weights_are_compared():
    check = roundtrip(inputs=None)
    assert check and check.notes == ("no outputs were compared; give inputs=",)


class Predictor:
    def __init__(self, network, change=lambda frame: frame):
        self.network, self.change = network, change

    def predict(self, ids):
        scores = self.network(ids)[:, 0, 0].numpy()
        columns = {
            "flag": scores > 0,
            "score": scores,
            "label": ["cat", "dog"],
            "tokens": [["a"], ["b", "c"]],
            "ragged": [np.float32([]), scores],
        }
        return self.change(pd.DataFrame(columns, index=["first", "second"]))


def of_predictor(change=lambda frame: frame):
    return roundtrip(
        Predictor(fitted()),
        lambda wrapper, directory: save(wrapper.network, directory),
        lambda directory: Predictor(load(directory), change),
        call=Predictor.predict,
        module=lambda wrapper: wrapper.network,
    )


def test_a_wrapper_that_predicts_a_dataframe():
    assert {"embed.weight", "flag", "tokens.1.1"} <= {row.path for row in of_predictor().rows}
    assert of_predictor()


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("flag", lambda frame: frame.flag ^ np.array([False, True])),
        ("score", lambda frame: frame.score + np.float32([0, 1e-3])),
        ("label", lambda frame: ["cat", "cow"]),
        ("tokens", lambda frame: [["a"], ["b"]]),
        ("ragged", lambda frame: [np.float32([]), np.float32([1, 2, 3])]),
    ],
)
def test_a_cell_that_differs_names_its_column_and_row(column, cells):
    check = of_predictor(lambda frame: frame.assign(**{column: cells}))
    assert len(check.findings) == 1
    assert f"column '{column}', row 'second'" in str(check)


@pytest.mark.parametrize(
    ("column", "dtype"), [("score", "float64"), ("label", "category"), ("flag", object)]
)
def test_a_column_of_another_dtype(column, dtype):
    check = of_predictor(lambda frame: frame.astype({column: dtype}))
    assert faults(check) == [(column, "dtype")]


def test_bad_functions_are_refused():
    model = fitted()
    for options, message in [
        ({"save": lambda model, directory: None}, "save wrote nothing"),
        ({"load": lambda directory: model}, "same object"),
        ({"load": lambda directory: copy.copy(model)}, "same weights in memory"),
        ({"load": lambda directory: None}, "return the loaded model"),
        ({"load": lambda directory: model.state_dict()}, "return the loaded model"),
        ({"save": "model.pt"}, "not callable"),
    ]:
        with pytest.raises(UsageError, match=message):
            roundtrip(model, **options)
    with pytest.raises(UsageError, match="give module="):
        roundtrip(Predictor(model), inputs=None)


def test_a_load_that_raises_fails_and_leaves_no_trace():
    folders = []

    def failing(directory):
        folders.append(directory)
        return load(directory, persistent=False)

    model = fitted()
    rng = torch.get_rng_state()
    check = roundtrip(model, load=failing)
    assert faults(check) == [(None, "error")]
    assert "the load function raised RuntimeError" in str(check) and "Unexpected key" in str(check)
    assert not folders[0].exists()
    assert torch.equal(rng, torch.get_rng_state())


@pytest.mark.slow
def test_a_model_in_another_interpreter():
    remote = pytest_parity.load(f"py:{__name__}:fitted", python=sys.executable)
    assert roundtrip(remote, f"py:{__name__}:save", f"py:{__name__}:load")
    with pytest.raises(UsageError, match="same object"):
        roundtrip(remote, f"py:{__name__}:save", lambda directory: remote)
    remote.norm.eps = 1e-3
    assert not roundtrip(remote, f"py:{__name__}:save", f"py:{__name__}:load")
