"""The lines at which two sides' code parts, and the small edits that repair it."""

import inspect
import json
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_parity import Parity, load, transfer
from pytest_parity.report.html_report import html_report
from pytest_parity.report.json_report import check_from, to_data
from pytest_parity.report.outcomes import ReportedTest, RunReport

WIDTH = 12


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.inward, self.outward = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 5)

    def forward(self, x):
        a, b = self.inward(x).chunk(2, -1)
        wave = torch.sin(a * 1.7)
        mixed = wave - b.cumsum(1)
        bent = mixed / (1 + mixed.abs())
        return self.outward(bent.clamp(-0.5, 0.6))


class Port(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.rate = fault, 1.1 if fault == "setting" else 1.7
        self.first, self.last = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 5)

    def forward(self, x):
        both = self.first(x.transpose(0, 1))
        phase = both[..., :WIDTH] * self.rate
        wave = phase.cos() if self.fault == "function" else phase.sin()
        total = torch.cumsum(both[..., WIDTH:], 1 if self.fault == "axis" else 0)
        mixed = total - wave if self.fault == "operands" else wave - total
        if self.fault != "dropped":
            mixed = F.softsign(mixed)
        if self.fault == "unnamed":
            mixed = torch.erf(mixed).asinh()
        cut = torch.clamp(mixed, -0.5, 0.3 if self.fault == "constant" else 0.6)
        return self.last(cut).transpose(0, 1)


def original():
    torch.manual_seed(0)
    return Original().eval()


def port(fault=None):
    model = Port(fault).eval()
    transfer(original(), model)
    return model


X = torch.randn(3, 7, WIDTH, generator=torch.Generator().manual_seed(1))


def cited(finding, side):
    return [line.text for line in finding.lines if line.side == side]


def only_finding(reference, candidate, **options):
    check = Parity().bisect(reference, candidate, inputs=X, **options)
    assert len(check.findings) == 1, check
    return check.findings[0]


@pytest.mark.parametrize(
    ("fault", "ref", "cand", "cause", "advice"),
    [
        ("function", "wave = torch.sin", "wave = phase", "wrong-op", "must be sin"),
        ("axis", "mixed = wave - b", "total = ", "layout", "0"),
        ("operands", "mixed = wave - b", "mixed = total", "wrong-op", "are exchanged"),
        ("constant", "return self.outward", "cut = ", "wrong-op", "has 0.3, and needs 0.6"),
        ("dropped", "bent = ", "mixed = total", "missing-op", "abs, add, div"),
        ("setting", "wave = torch.sin", "phase = ", "scale", "1."),
    ],
)
def test_the_first_line_of_each_side_and_the_edit(fault, ref, cand, cause, advice):
    found = only_finding(original(), port(fault))
    assert cited(found, "reference")[0].startswith(ref), found
    assert any(text.startswith(cand) for text in cited(found, "candidate")[:2]), found
    assert (found.cause, found.confirmed) == (cause, True), found
    assert advice in found.message


def test_a_number_is_traced_to_where_it_was_set():
    assert any(
        "self.rate = " in t for t in cited(only_finding(original(), port("setting")), "candidate")
    )


class Looking(nn.Module):
    def __init__(self, axis=-1, causal=True, power=-0.5):
        super().__init__()
        torch.manual_seed(0)
        self.causal, self.power = causal, power
        self.keys, self.bias = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.randn(7, 7))
        self.attend = nn.Softmax(dim=axis)

    def forward(self, x):
        x = F.scaled_dot_product_attention(
            x, x, x, is_causal=self.causal
        )  # fmt: skip
        scores = (x * WIDTH**self.power) @ self.keys(x).mT
        scores = scores + self.bias
        return self.attend(scores) @ x


@pytest.mark.parametrize(
    ("fault", "text"),
    [({"axis": -2}, "self.attend = nn.Softmax"), ({"causal": False}, "x, x, x, is_causal")],
)
def test_the_line_that_built_a_stock_layer_or_holds_an_argument_is_cited(fault, text):
    check = Parity().bisect(Looking(), Looking(**fault), inputs=X)
    assert any(line.startswith(text) for line in cited(check.findings[0], "candidate")), check
    assert str(check).startswith("parity: 1 fault, in")


def test_a_factor_on_the_scores_is_asked_for_before_their_bias():
    class Written(Looking):
        def forward(self, x):
            scores = (x * WIDTH**self.power) @ self.keys(x).mT
            scores = scores + self.bias
            return scores.softmax(-1) @ x

    found = only_finding(Written(), Written(power=-1))
    product = inspect.getsourcelines(Written.forward)[1] + 1
    assert f"scores (test_lines.py:{product}) must be multiplied by 3.4641" in found.message


class Angles(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first = first

    def forward(self, x):
        return self.first(x), x.sin()


class Turning(nn.Module):
    def __init__(self, first):
        super().__init__()
        torch.manual_seed(0)
        self.angles, self.last = Angles(first), nn.Linear(WIDTH, 5)

    def forward(self, x):
        cos, sin = self.angles(x)
        return self.last(x * cos + x.flip(-1) * sin)


def test_a_result_that_equals_its_sibling_is_not_confirmed_as_a_wrong_input():
    check = Parity().bisect(Turning(torch.cos), Turning(torch.sin), inputs=X)
    assert not check
    assert not [f for f in check.findings if f.confirmed and "candidate uses" in f.message], check
    assert "result 1 of angles; the reference, the result 0" in check.findings[0].message, check


def test_lines_are_few_and_true():
    found = only_finding(original(), port("unnamed"))
    source = inspect.getsource(sys.modules[__name__]).split("\n")
    assert 2 <= len(found.lines) <= 6
    assert all((e.file, e.text) == (__file__, source[e.number - 1].strip()) for e in found.lines)
    assert cited(found, "candidate")[0] == "mixed = torch.erf(mixed).asinh()"


def test_every_report_has_them():
    check = Parity().bisect(original(), port("constant"), inputs=X)
    line = next(each for each in check.findings[0].lines if each.side == "candidate")
    assert f"test_lines.py:{line.number}  cut = torch.clamp" in str(check)
    assert "self.fault == &quot;constant&quot;" in html_report(
        RunReport([ReportedTest("t", checks=[check])], False, [])
    )
    assert check_from(json.loads(json.dumps(to_data(check)))).findings == check.findings


def test_a_pass_records_no_operation(caplog):
    with caplog.at_level("DEBUG", "pytest_parity"):
        assert Parity().bisect(original(), port(), inputs=X).ok
    assert "to match its tensors" in caplog.text
    assert "record" not in caplog.text


def test_in_16_bits():
    found = only_finding(original(), port("function").bfloat16())
    assert cited(found, "candidate")[0].startswith("wave = phase"), found
    assert cited(found, "reference")[0].startswith("wave = torch.sin"), found


def test_stock_layers_cite_their_own_code():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(WIDTH, 9), nn.GELU(), nn.Linear(9, 4))
    candidate = nn.Sequential(reference[0], nn.GELU("tanh"), reference[2])
    assert cited(only_finding(reference, candidate), "candidate")[0].startswith("return F.gelu(")


@pytest.mark.parametrize("remote", ["reference", "candidate"])
def test_in_another_interpreter(remote):
    here = {"reference": original, "candidate": lambda: port("function")}
    there = {"reference": ("original", {}), "candidate": ("port", {"fault": "function"})}
    name, options = there[remote]
    worker = load(f"py:tests.diagnose.test_lines:{name}", python=sys.executable, **options)
    found = only_finding(*(worker if side == remote else build() for side, build in here.items()))
    assert cited(found, "reference")[0].startswith("wave = torch.sin"), found
    assert cited(found, "candidate")[0].startswith("wave = phase"), found


def test_against_a_dump_the_other_side_gives_its_lines(tmp_path):
    model = port("function")
    with torch.no_grad():
        np.save(tmp_path / "1_inward.npy", model.first(X).numpy())
        np.save(tmp_path / "2_output.npy", model(X).numpy())
    found = only_finding(original(), load(f"trace:{tmp_path}"))
    assert "wave = torch.sin(a * 1.7)" in cited(found, "reference")
    assert not cited(found, "candidate")


class Unrelated(Port):
    def forward(self, x):
        both = self.first(x)
        low = both[..., 1::2].exp()
        high = both[..., ::2].tanh()
        ratio = high / low
        cut = ratio.atan()
        return self.last(cut)


def test_it_says_so_where_no_inner_value_is_shared():
    model = Unrelated()
    transfer(original(), model)
    found = only_finding(original(), model)
    assert found.cause == "unknown"
    assert any("share no inner value" in detail for detail in found.details), found


def keras_port(function):
    import keras

    class Layers(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.last = keras.layers.Dense(2 * WIDTH), keras.layers.Dense(5)

        def call(self, x):
            a, b = keras.ops.split(self.first(x), 2, -1)
            wave = getattr(keras.ops, function)(a * 1.7)
            mixed = keras.ops.softsign(wave - keras.ops.cumsum(b, 1))
            return self.last(keras.ops.clip(mixed, -0.5, 0.6))

    model = Layers()
    model(X.numpy())
    return model


def flax_port(function):
    from flax import nnx
    from jax import numpy as jnp

    class Layers(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
            self.last = nnx.Linear(WIDTH, 5, rngs=rngs)

        def __call__(self, x):
            a, b = jnp.split(self.first(x), 2, -1)
            wave = getattr(jnp, function)(a * 1.7)
            mixed = nnx.soft_sign(wave - jnp.cumsum(b, 1))
            return self.last(jnp.clip(mixed, -0.5, 0.6))

    return Layers(nnx.Rngs(0))


@pytest.mark.slow
@pytest.mark.parametrize("build", [keras_port, flax_port])
def test_in_other_frameworks(build):
    model = build("cos")
    transfer(original(), model)
    found = only_finding(original(), model)
    assert cited(found, "reference")[0].startswith("wave = torch.sin"), found
    assert cited(found, "candidate")[0].startswith("wave = getattr"), found
    assert (found.cause, found.confirmed) == ("wrong-op", True), found
    backward = only_finding(model, original())
    assert cited(backward, "reference")[0].startswith("wave = getattr"), backward


@pytest.mark.slow
def test_a_graph_cites_its_nodes(tmp_path):
    torch.onnx.export(port("function"), (X,), tmp_path / "port.onnx", dynamo=False)
    graph = load(f"onnx:{tmp_path / 'port.onnx'}")
    found = only_finding(original(), graph, cand_call=lambda m, x: m(x)[0])
    assert " = Cos(" in cited(found, "candidate")[0], found
    assert cited(found, "reference")[0].startswith("wave = torch.sin"), found
    assert found.lines[-1].file.endswith("port.onnx")
