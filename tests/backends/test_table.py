"""Runs every cell of the table in docs/frameworks.md."""

import copy
import importlib
import shutil
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from pytest_parity import Parity, backends, load, transfer
from pytest_parity.cli import main
from pytest_parity.errors import UsageError

DOCS = Path(__file__).parents[2] / "docs" / "frameworks.md"
X = np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)
SLOW = ("Keras", "Keras 2", "Flax nnx", "Flax linen")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def cells():
    blocks = DOCS.read_text(encoding="utf-8").split("\n\n")
    table = next(block for block in blocks if block.startswith("| Check")).splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table)
    for check, *claims in rows:
        for side, claim in zip(header[1:], claims, strict=True):
            if side == "GGUF":  # it runs only language models, which test_gguf.py has
                continue
            marks = [pytest.mark.slow] if side in SLOW else []
            yield pytest.param(check, side, claim, marks=marks, id=f"{check}-{side}")


@cache
def reference(faulty=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).eval()
    model[0].weight.data[1] += 0.01 * faulty
    return model


def in_keras(model, folder, library="keras"):
    keras = importlib.import_module(library)
    layers = keras.layers.Dense(6, "tanh", name="first"), keras.layers.Dense(3, name="second")
    return keras.Sequential([keras.Input((4,)), *layers])


def exported(model, folder):
    rows = {0: torch.export.Dim.AUTO}
    return torch.export.unflatten(
        torch.export.export(model, (torch.tensor(X),), dynamic_shapes=(rows,))
    )


def in_nnx(model, folder):
    from flax import nnx

    def zeros(key, shape, dtype):
        return np.zeros(shape, dtype)

    how = {"kernel_init": zeros, "bias_init": zeros, "rngs": nnx.Rngs(0)}
    return nnx.Sequential(nnx.Linear(4, 6, **how), nnx.tanh, nnx.Linear(6, 3, **how))


def in_linen(model, folder):
    from flax import linen

    def zeros(*shape):
        return {"kernel": np.zeros(shape, "float32"), "bias": np.zeros(shape[1], "float32")}

    variables = {"params": {"layers_0": zeros(4, 6), "layers_2": zeros(6, 3)}}
    return linen.Sequential([linen.Dense(6), linen.tanh, linen.Dense(3)]).bind(variables)


def in_mlx(model, folder):
    from mlx import nn

    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).eval()


def in_onnx(model, folder):
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.tensor(X),), folder / "m.onnx", dynamo=False, **names)
    return load(f"onnx:{folder / 'm.onnx'}")


BUILDERS = {
    "torch": lambda model, folder: model,
    "torch.compile": lambda model, folder: torch.compile(model, backend="eager"),
    "TorchScript": lambda model, folder: torch.jit.script(model),
    "torch.export": exported,
    "Keras": in_keras,
    "Keras 2": partial(in_keras, library="tf_keras"),
    "Flax nnx": in_nnx,
    "Flax linen": in_linen,
    "MLX": in_mlx,
    "ONNX": in_onnx,
}


def port(side, folder, faulty):
    model = BUILDERS[side](copy.deepcopy(reference(faulty)), folder)
    if side in (*SLOW, "MLX"):
        transfer(reference(faulty), model)
    return model


def call(model, x):
    output = model(x)
    return output["y"] if isinstance(output, dict) else output


def saved(side, model, folder):
    folder = Path(folder)
    if side == "ONNX":
        return shutil.copy(model.graph.path, folder / "copy.onnx")
    if side.startswith("Keras"):
        model.save(path := folder / ("m.h5" if side == "Keras 2" else "m.keras"))
    elif side == "MLX":
        model.save_weights(str(path := folder / "m.safetensors"))
    elif side.startswith("Flax"):
        from flax import nnx, serialization

        tree = model.variables if side == "Flax linen" else nnx.to_pure_dict(nnx.state(model))
        (path := folder / "m.msgpack").write_bytes(serialization.to_bytes(tree))
    else:
        torch.save(model.state_dict(), path := folder / "m.pt")
    return path


def passes(check, side, folder, faulty):
    """Whether the check passes on a correct candidate, or on one with a fault that it can see."""
    parity, model = Parity(), port(side, folder, faulty)
    parity.inputs(X)

    def loss(model, x):
        y = call(model, x)
        return (y * y)[0, 0]

    def step(model):
        rows = backends.of_model(model).adopt(backends.export(X))
        return lambda tokens: call(model, rows)[int(tokens[-1])]

    if check == "transfer":
        transfer(reference(not faulty), model)  # which swaps the two
        return not parity.stage("y", reference(), lambda x: call(model, x))
    if check == "parity diff":
        torch.save(reference().state_dict(), folder / "reference.pt")
        code = main(["diff", str(folder / "reference.pt"), str(saved(side, model, folder))])
        if code == 2:
            raise UsageError("could not compare")
        return code == 0
    return {
        "stage": lambda: parity.stage("y", reference(), lambda x: call(model, x)),
        "bisect": lambda: parity.bisect(reference(), model, cand_call=call),
        "weights": lambda: parity.weights(reference(), model),
        "gradients": lambda: parity.gradients(reference(), model, ref_loss=loss, cand_loss=loss),
        "roundtrip": lambda: parity.roundtrip(
            port(side, folder, False), partial(saved, side), lambda _: model, call=call
        ),
        "decode": lambda: parity.decode(step(reference()), step(model), [0], steps=2),
        "invariance": lambda: parity.invariance(
            model, call=lambda m, x: call(m, x + x[:1] if faulty else x)
        ),
    }[check]()


@pytest.mark.parametrize(("check", "side", "claim"), list(cells()))
def test_cell(check, side, claim, tmp_path):
    if claim == "no":
        with pytest.raises(UsageError, match="cannot differentiate|could not compare"):
            passes(check, side, tmp_path, faulty=False)
        return
    right, wrong = (passes(check, side, tmp_path, faulty) for faulty in (False, True))
    assert right, str(right)
    assert not wrong
    if check == "bisect":
        placed = [finding.reference for finding in wrong.findings] == ["0"]
        assert claim == ("yes" if placed else "whole"), str(wrong)
        assert placed or side in str(wrong)
    else:
        assert claim == "yes"
