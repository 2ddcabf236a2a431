"""The written converter, rules with patterns, and sources that cannot be run."""

import ast

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from pytest_parity import UsageError, load, transfer


def blocks(name, count=12):
    def block():
        return nn.ModuleDict({"up": nn.Linear(4, 6), "down": nn.Linear(6, 4)})

    return nn.ModuleDict({name: nn.ModuleList(block() for _ in range(count))})


def same(written, target):
    torch.testing.assert_close(written, dict(target.state_dict()), atol=0, rtol=0)


@pytest.fixture
def script(tmp_path):
    return tmp_path / "convert.py"


def test_layers_are_folded_in_the_script_and_in_the_table(script):
    result = transfer(blocks("h"), blocks("layers"))
    result.script(script)
    row = 'rule("layers.{i}.up.{p}", ["h.{i}.up.{p}"], i=range(12), p=("weight", "bias"))'
    assert row in script.read_text() and "layers.7" not in script.read_text()
    assert "pytest_parity" not in script.read_text()
    assert "layers.*.up.weight (12)" in str(result) and len(result) == 48


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda tensors: tensors.pop("h.3.up.bias"), "lacks 1 tensors, such as ['h.3.up.bias']"),
        (lambda tensors: tensors.update(more=torch.ones(1)), "left over, such as ['more']"),
    ],
)
def test_a_key_that_is_missing_or_left_over_stops_it(script, run_script, change, said):
    source = blocks("h")
    transfer(source, blocks("layers")).script(script)
    change(tensors := dict(source.state_dict()))
    done, written = run_script(script, tensors)
    assert done.returncode and said in done.stderr and written is None


@pytest.mark.parametrize("name", ['"""; raise SystemExit(3) #', "{i}{0}}", "a\nb\\", "größe'"])
def test_a_name_stays_a_string(script, run_script, name):
    source, target = blocks(name, 2), blocks(f"x{name}", 2)
    source.register_buffer(f"spare{name}", torch.ones(3))
    transfer(source, target).script(script)
    done, written = run_script(script, source.state_dict())
    assert done.returncode == 0, done.stderr
    same(written, target)
    calls = [n.func for n in ast.walk(ast.parse(script.read_text())) if isinstance(n, ast.Call)]
    assert sum(getattr(each, "id", "") == "SystemExit" for each in calls) == 2  # its own


def test_one_rule_with_a_pattern_covers_every_layer(script, run_script):
    source, target = blocks("h"), blocks("layers")
    rules = {"layers.*.up.weight": (["h.*.down.weight"], lambda w: 2 * w.T)}
    rules |= {"layers.*.down.weight": (["h.*.up.weight"], lambda w: w.T)}
    transfer(source, target, rules=rules).script(script)
    assert torch.equal(target.layers[11].up.weight, 2 * source.h[11].down.weight.T)
    same(run_script(script, source.state_dict())[1], target)


@pytest.mark.parametrize("form", ["dict", "safetensors", "pt"])
def test_a_checkpoint_is_a_source(form, tmp_path):
    source, target = blocks("h", 3), blocks("layers", 3)
    given = source.state_dict()
    if form != "dict":
        (save_file if form == "safetensors" else torch.save)(given, given := tmp_path / f"a.{form}")
    transfer(given, target)
    same({k.replace("h.", "layers."): v for k, v in source.state_dict().items()}, target)
    with pytest.raises(UsageError, match="a checkpoint cannot be run"):
        transfer(given, target, inputs=torch.ones(1, 4))


def test_a_checkpoint_with_the_convolutions_of_another_framework_is_a_source():
    kernel, bias, target = torch.randn(3, 2, 4), torch.randn(4), nn.Sequential(nn.Conv1d(2, 4, 3))
    transfer({"conv.kernel": kernel, "conv.bias": bias}, target)
    same({"0.weight": kernel.permute(2, 1, 0), "0.bias": bias}, target)


def halves(tied):
    tables = [nn.Embedding(30, 8)] * 2 if tied else [nn.Embedding(30, 8), nn.Embedding(30, 8)]
    return nn.ModuleDict(
        (name, nn.ModuleDict({"embed_tokens": table, "fc": nn.Linear(8, 8)}))
        for name, table in zip(["encoder", "decoder"], tables)
    )


def test_a_table_that_only_the_source_ties_is_guessed_for_both():
    source, target = halves(True), nn.ModuleDict({"model": halves(False)})
    with pytest.raises(UsageError, match="one layer where the target has two") as caught:
        transfer(source, target)
    transfer(source, target, rules=ast.literal_eval(str(caught.value).partition("rules=")[2]))
    same({f"model.{k}": v for k, v in source.state_dict().items()}, target)


def test_tying_in_the_target_alone_is_not_settled_by_dropping_a_weight():
    with pytest.raises(UsageError, match="untie") as caught:
        transfer(halves(False), nn.ModuleDict({"model": halves(True)}))
    assert "  rules={" not in str(caught.value)


def test_a_refusal_starts_from_the_number_of_blocks():
    with pytest.raises(UsageError) as caught:
        transfer(blocks("h", 3), blocks("layers", 2))
    lines = str(caught.value).splitlines()
    assert "3 blocks against 2" in lines[0] and len(lines) < 6


@pytest.mark.filterwarnings("ignore")
def test_the_gates_of_an_onnx_lstm_are_reordered_in_a_script_too(script, run_script, tmp_path):
    source, target = nn.LSTM(4, 3), nn.LSTM(4, 3)
    torch.onnx.export(source, (torch.randn(5, 1, 4),), tmp_path / "m.onnx", dynamo=False)
    graph = load(f"onnx:{tmp_path}/m.onnx")
    result = transfer(graph, target)
    same(dict(source.state_dict()), target)
    result.script(script)
    names = {name for sources in result.values() for name in sources}
    stored = {name: torch.tensor(result.source.values(name)) for name in names}
    done, written = run_script(script, stored)
    assert done.returncode == 0, done.stderr
    same(written, target)
