import io
import re
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from pytest_parity import progress
from pytest_parity.checks.weights import weights


def figures(a, b):
    a, b = a.double().flatten(), b.double().flatten()
    d = (a - b).abs()
    return {
        "sum_abs": d.sum().item(),
        "max_abs": d.max().item(),
        "relative_l1": (d.sum() / max(a.abs().sum(), b.abs().sum())).item(),
        "cosine": (a @ b / (a.norm() * b.norm())).item(),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("size", [5, 1_200_001])
def test_the_figures_are_those_of_float64(diff, normal, dtype, size):
    a = normal(size).to(dtype)
    b = (1.5 * a + normal(size)).to(dtype)
    found = diff({"w": a}, {"w": b}).tensors["w"]
    assert {name: found[name] for name in figures(a, b)} == pytest.approx(figures(a, b), rel=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_a_faint_change_keeps_its_digits_at_any_scale(diff, normal, scale):
    a = normal(5000) * scale
    b = a + normal(5000) * scale * 1e-5
    found, expected = diff({"w": a}, {"w": b}).tensors["w"], figures(a, b)
    assert 1 - found["cosine"] == pytest.approx(1 - expected["cosine"], rel=1e-2, abs=0)
    assert found["sum_abs"] == pytest.approx(expected["sum_abs"], rel=1e-5, abs=0)


def test_zeros_scalars_and_nan(diff):
    nan, inf, t = float("nan"), float("inf"), torch.tensor
    cases = {
        "zeros": (t([0.0, 0]), t([0.0, 0]), "same", 0, 0, 1),
        "from zero": (t([0.0, 0]), t([1.0, 2]), "changed", 3, 1, 0),
        "count": (t(4), t(5), "changed", 1, 0.2, 1),
        "huge": (t(2**60), t(2**60 + 1), "changed", 1, 2**-60, 1),
        "unsigned": (t([1], dtype=torch.uint8), t([4], dtype=torch.uint8), "changed", 3, 0.75, 1),
        "flag": (t([True, False]), t([True, True]), "changed", 1, 0.5, 0.5**0.5),
        "mask": (t([-inf, 1]), t([-inf, 1]), "same", 0, 0, 1),
        "nan": (t([1.0, 2]), t([nan, 4]), "non-finite", 2, 0.5, 1),
        "both nan": (t([nan, 1]), t([nan, 1]), "non-finite", 0, 0, 1),
        "empty": (t([]), t([]), "same", 0, 0, 1),
        "cast": (t([1.0, 2]), t([1.0, 2]).half(), "dtype", 0, 0, 1),
        "grown": (t([1.0, 2]), t([1.0, 2, 3]), "shape", None, None, None),
    }
    result = diff(*({name: case[side] for name, case in cases.items()} for side in (0, 1)))
    for name, case in cases.items():
        found = [
            result.tensors[name][key] for key in ("status", "sum_abs", "relative_l1", "cosine")
        ]
        assert found == pytest.approx(case[2:]), name
    assert [layer["name"] for layer in result.pair["layers"][:2]] == ["nan", "both nan"]
    assert "1 NaN or infinite" in result.out and "shape (2,) -> (3,)" in result.out


@pytest.fixture
def base(normal):
    return {f"layers.{i}.{leaf}": normal(8, 8) for i in range(12) for leaf in ("weight", "bias")}


def moved(base, **by):
    return {n: v * (1 + by.get("l" + n.split(".")[1], 0)) for n, v in base.items()}


def test_layers_come_most_changed_first_for_every_pair(diff, base):
    result = diff(base, moved(base, l3=0.01, l10=0.5), base)
    assert (result.code, result.json["version"], result.json["same"]) == (1, 1, False)
    verdicts = [(pair["a"], pair["b"], pair["same"]) for pair in result.json["pairs"]]
    assert verdicts == [(0, 1, False), (0, 2, True), (1, 2, False)]
    top = [(layer["name"], layer["changed"]) for layer in result.pair["layers"][:3]]
    assert top == [("layers.10", 2), ("layers.3", 2), ("layers.0", 0)]
    assert "A vs B  different: 4 of 24 paired tensors changed" in result.out
    assert "unchanged\n    layers.0-2\n    layers.4-9\n    layers.11\n" in result.out


def test_a_few_changed_tensors_are_named_and_many_are_summed_up_by_layer(diff, base):
    def listed(other):
        rows = diff(base, other).out.partition("most changed first\n")[2].partition("\n\n")[0]
        return [row.split()[-1] for row in rows.splitlines()]

    few = {
        "layers.3.bias": base["layers.3.bias"] * 1.1,
        "layers.7.weight": -base["layers.7.weight"],
    }
    assert listed(base | few) == ["layers.7.weight", "layers.3.bias"]
    many = moved(base, **{f"l{i}": 0.1 * (i + 1) for i in range(6)})
    assert listed(many) == [f"layers.{i}" for i in range(5, -1, -1)]


def test_threshold_and_filters_decide_the_exit_code(diff, base):
    other = moved(base, l3=0.01)
    assert diff(base, other, "--threshold", 0.005).code == 1
    assert diff(base, other, "--threshold", 0.02).code == 0
    assert diff(base, other, "--include", "*.3.bias").code == 1
    ignored = diff(base, other, "--ignore", "layers.3")
    assert ignored.code == 0 and "2 filtered out" in ignored.out
    for bad in (["--include", "nothing"], ["--ignore", "*"], ["--threshold", "nan"]):
        assert diff(base, other, *bad).code == 2


def test_a_filter_that_matches_nothing_is_pointed_out(diff, base):
    result = diff(base, base, "--ignore", "3.bias", "--ignore", "layers.4", "--ignore", "nowhere")
    assert result.code == 0
    assert result.err.splitlines() == [
        "parity diff: warning: --ignore '3.bias' matches no tensor; did you mean '*3.bias'?",
        "parity diff: warning: --ignore 'nowhere' matches no tensor",
    ]
    assert "--include 'x'" in diff(base, base, "--include", "x", "--include", "layers.1").err


def test_what_differs_comes_first_and_the_rest_is_folded(diff, normal, tmp_path):
    a, b = {"token": normal(5)}, {}
    for i, j in enumerate((0, 2, 1)):
        a |= {f"layer.{i}.{name}.weight": normal(8, 8) for name in "qkv"}
        b[f"h.{i}.qkv.weight"] = torch.cat([a[f"layer.{i}.{name}.weight"] for name in "qkv"])
        a[f"layer.{i}.scale1"] = b[f"h.{j}.g"] = normal(7)
    lines = diff(a, b, "--html", tmp_path / "page.html").out.partition("A vs B")[2].splitlines()
    assert "2 of 12 paired tensors changed (2 saved under each other's names), 1 only" in lines[0]
    assert [line.strip() for line in lines[1:] if line] == [
        "only in A",
        "token  float32 (5,)",
        "mismatched",
        "layer.1.scale1  saved under another weight's name, h.2.g",
        "layer.2.scale1  saved under another weight's name, h.1.g",
        "notes",
        "layer.N.q.weight  fused: h.N.qkv.weight[0:8]",
        "layer.N.k.weight  fused: h.N.qkv.weight[8:16]",
        "layer.N.v.weight  fused: h.N.qkv.weight[16:24]",
        "renamed",
        "layer.N.scale1 -> h.N.g",
    ]
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert page.index("2 mismatched") < page.index("By depth") and "Changed tensors" not in page
    assert "different: 1 only in A, 0 of 9" in diff(a, b, "--ignore", "*.g").out


def test_a_report_never_replaces_a_checkpoint(diff, base, tmp_path):
    assert "is one of the checkpoints" in diff(base, base, "--html", tmp_path / "0.pt").err


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model.bert.", "base_model.model."])
def test_wrappers_are_seen_through_when_every_value_has_changed(diff, base, normal, prefix):
    result = diff(base, {prefix + name: normal(8, 8) for name in base})
    assert list(result.how) == [(name, prefix + name) for name in base]


def test_weight_norm_in_its_old_new_and_folded_forms(diff, seeded):
    new = seeded(nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3), dim=2)))
    old = {
        "0.bias": new[0].bias.detach(),
        "0.weight_g": new[0].parametrizations.weight.original0.detach(),
        "0.weight_v": new[0].parametrizations.weight.original1.detach(),
    }
    assert diff(old, dict(new.state_dict())).code == 0
    folded = {"0.bias": old["0.bias"], "0.weight": new[0].weight.detach()}
    assert diff(old, folded).code == diff(folded, old).code == 0
    assert diff(old, {**folded, "0.weight": folded["0.weight"] * 1.001}).code == 1


def test_a_tied_weight_that_is_saved_once(diff, normal, tmp_path):
    table = normal(30, 8)
    save_file({"embed.weight": table}, tmp_path / "once")
    for head in (table, table.clone()):
        result = diff({"embed.weight": table, "head.weight": head}, tmp_path / "once")
        assert result.code == 0 and result.how["head.weight", "embed.weight"] == ["tied"]
    assert diff({"embed.weight": table, "head.weight": table + 1}, tmp_path / "once").code == 1


def test_renamed_transposed_split_and_fused_are_reported_as_just_that(diff, normal):
    q, k, v = normal(24, 12).split([16, 4, 4])
    (gate, up), conv = normal(2, 12, 20), normal(5, 3, 2, 2)
    a = {"qkv.w": torch.cat([q, k, v]), "qkv.b": torch.zeros(24), "gate.w": gate, "up.w": up}
    b = {"q.w": q.T, "k.w": k.T, "v.w": v.T, "both.w": torch.cat([gate, up], 1)}
    b |= {"q.b": torch.zeros(16), "k.b": torch.zeros(4), "v.b": torch.zeros(4)}
    a |= {"conv.weight": conv, "old.scale": (scale := normal(7)), "lost": normal(9)}
    b |= {"conv.kernel": conv.permute(2, 3, 1, 0), "new.scale": scale, "found": normal(9)}
    result = diff(a, b)
    assert result.how == {
        ("qkv.w[0:16]", "q.w"): ["split", "transposed"],
        ("qkv.w[16:20]", "k.w"): ["split", "transposed"],
        ("qkv.w[20:24]", "v.w"): ["split", "transposed"],
        ("qkv.b[0:16]", "q.b"): ["split"],
        ("qkv.b[16:20]", "k.b"): ["split"],
        ("qkv.b[20:24]", "v.b"): ["split"],
        ("gate.w", "both.w[:, 0:20]"): ["fused"],
        ("up.w", "both.w[:, 20:40]"): ["fused"],
        ("conv.weight", "conv.kernel"): ["renamed", "transposed"],
        ("old.scale", "new.scale"): ["renamed"],
    }
    assert not any(tensor["changed"] for tensor in result.pair["tensors"])
    alone = [[entry["name"] for entry in result.pair[side]] for side in ("only_a", "only_b")]
    assert (result.code, alone) == (1, [["lost"], ["found"]])
    assert diff(a, b, "--ignore", "lost", "--ignore", "found").code == 0


@pytest.mark.parametrize("shape", [(6, 6), (6, 9)])
def test_a_transpose_under_the_same_name_is_a_difference(diff, normal, shape):
    result = diff({"w": (w := normal(*shape))}, {"w": w.T})
    assert (result.code, result.tensors["w"]["status"]) == (1, "transposed")


@pytest.mark.parametrize(
    ("shape", "port", "wrong"),
    [
        ((8, 4), lambda w: w.reshape(4, 8), True),
        ((8, 4), lambda w: w.reshape(4, 8).T, True),
        ((5, 3, 2, 2), lambda w: w.reshape(2, 2, 3, 5), True),
        ((8, 4), lambda w: w.T.reshape(4, 2, 4), False),
        ((8, 4), lambda w: w.reshape(8, 4, 1), False),
    ],
)
def test_a_reshape_in_place_of_a_transpose_shows_under_a_new_name(diff, normal, shape, port, wrong):
    a = {"l.weight": normal(*shape), "m.weight": normal(6, 4)}
    b = {"l.kernel": port(a["l.weight"]), "m.kernel": a["m.weight"].T}
    result = diff(a, b)
    assert result.code == wrong
    assert result.tensors["l.weight"]["status"] == ("reshaped" if wrong else "same")
    assert [finding.cause for finding in weights(a, b).findings] == ["weight-transposed"] * wrong


def test_renamed_tensors_are_found_after_fine_tuning_and_constants_follow_them(diff, normal):
    a, b = {}, {}
    for i in range(3):
        a[f"h.{i}.fc.weight"], a[f"h.{i}.fc.bias"] = normal(8, 8), torch.zeros(8)
    for i in (2, 1, 0):
        b[f"block_{i}.dense.weight"] = a[f"h.{i}.fc.weight"] + 0.05 * normal(8, 8)
        b[f"block_{i}.dense.bias"] = normal(8) * (i == 1)
    result = diff(a, b)
    assert sorted(result.how) == list(zip(sorted(a), sorted(b)))
    assert [result.tensors[f"h.{i}.fc.bias"]["changed"] for i in range(3)] == [False, True, False]


def test_one_changed_element_of_a_renamed_tensor_is_seen(diff, normal):
    other = (w := normal(300, 300)).clone()
    other[123, 45] += 1
    assert diff({"a": w}, {"b": other}).tensors["a"]["max_abs"] == pytest.approx(1)


def test_the_page_is_self_contained_and_names_stay_text(diff, base, normal, tmp_path):
    name = '"><script>alert(1)</script>\x1b[2J'
    a, b = {**base, name: normal(3)}, {**moved(base, l3=0.1), name: normal(3)}
    result = diff(a, b, a, "--html", tmp_path / "out" / "page.html")
    page = (tmp_path / "out" / "page.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "\x1b" not in result.out
    assert not re.search(r"<script|src=|href=|url\(", page)
    charts = page.partition("Changed tensors")[2]
    assert charts.count('class="bar"') == 3 * 3 * 3  # tensors, measures, pairs
    assert "layers.3.bias" in charts and "layers.4" not in charts


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(diff, base, monkeypatch, terminal):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda self: terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0)
    diff(base, base)
    drawn = stream.getvalue()
    assert ("100%" in drawn and drawn.endswith(" \r")) if terminal else not drawn


@pytest.mark.slow
def test_fairseq_and_hub_wav2vec2_pair_with_no_rules(diff):
    from fixtures import wav2vec2

    wav2vec2.build()
    result = diff(wav2vec2.FINETUNED, wav2vec2.HUB_NAME)
    assert "fairseq" not in sys.modules
    assert [tensor["status"] for tensor in result.pair["tensors"]] == ["same"] * 212
    assert [entry["name"] for entry in result.pair["only_a"]] == ["w2v_encoder.w2v_model.mask_emb"]
    assert not result.pair["only_b"]
    assert "w2v_encoder.w2v_model.encoder.layers.N.fc1 -> " in result.out
