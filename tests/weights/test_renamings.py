"""A renaming does not excuse a mistake in it, even one that is made in every layer."""

import pytest
import torch

from pytest_parity.checks.weights import weights

LAYERS = range(3)


@pytest.fixture
def verdicts(diff):
    """What `parity diff` calls changed. `parity.weights` must fail exactly when that does."""

    def judge(a, b, *options):
        result = diff(a, b, *options)
        assert result.code == (not weights(a, b).ok)
        return {name: t["status"] for name, t in result.tensors.items() if t["changed"]}

    return judge


@pytest.fixture
def stack(normal):
    return lambda names, *shape: {f"layer.{i}.{n}": normal(*shape) for i in LAYERS for n in names}


def renamed(state, names, layers=LAYERS):
    return {
        f"h.{i}.{new}": state[f"layer.{j}.{old}"]
        for i, j in enumerate(layers)
        for old, new in names
    }


@pytest.mark.parametrize(
    ("ours", "theirs", "shape"),
    [
        ("query.weight key.weight", "q_proj.weight k_proj.weight", (8, 8)),
        ("query.weight key.weight value.weight", "wq.weight wk.weight wv.weight", (8, 8)),
        ("query.bias key.bias", "q.bias k.bias", (8,)),
        ("gate.weight up.weight", "gate_conv.weight up_conv.weight", (4, 4, 3)),
        ("ln_1.weight ln_2.weight", "norm1.weight norm2.weight", (8,)),
        ("bn.running_mean bn.running_var", "norm.moving_mean norm.moving_variance", (8,)),
        ("ln.weight ln.bias", "norm.scale norm.bias", (8,)),
    ],
)
def test_weights_under_each_others_names(verdicts, stack, ours, theirs, shape):
    ours, theirs = ours.split(), theirs.split()
    a = stack(ours, *shape)
    assert not verdicts(a, renamed(a, list(zip(ours, theirs))))
    b = renamed(a, list(zip(ours, theirs[1:] + theirs[:1])))
    assert verdicts(a, b) == dict.fromkeys(a, "crossed")
    assert verdicts(a, b, "--include", f"layer.1.{ours[0]}") == {f"layer.1.{ours[0]}": "crossed"}


def test_layers_in_another_order(verdicts, stack):
    a, names = stack(["fc.weight"], 8, 8), [("fc.weight", "dense.weight")]
    assert list(verdicts(a, renamed(a, names, (2, 1, 0)))) == [f"layer.{i}.fc.weight" for i in "02"]
    assert not verdicts(a, {f"block{i + 1}.w": v for i, v in enumerate(a.values())})


@pytest.mark.parametrize(
    ("fused", "parts"),
    [
        ("c_attn.weight", "query key value"),
        ("query_key_value.weight", "q_proj k_proj v_proj"),
        ("to_kqv.weight", "key query value"),
        ("gate_up_proj.weight", "gate_proj up_proj"),
    ],
)
def test_the_blocks_of_a_fused_weight_in_another_order(verdicts, normal, fused, parts):
    a = {f"layer.{part}.weight": normal(8, 8) for part in parts.split()}
    first, second, *rest = a.values()
    right, wrong = (
        {f"h.{fused}": torch.cat([*two, *rest])} for two in ((first, second), (second, first))
    )
    assert not verdicts(a, right) and not verdicts(right, a)
    assert verdicts(a, wrong) == dict.fromkeys(list(a)[:2], "crossed")
    assert list(verdicts(wrong, a).values()) == ["crossed"] * 2


def test_squares_that_are_not_turned_as_the_others_are(verdicts, stack):
    squares, oblong = stack(["query.weight"], 8, 8), stack(["up.weight"], 12, 8)
    a = {**squares, **oblong, "mix.weight": torch.eye(8)}

    def turned(names):
        return {f"{n[:-6]}kernel": v.T.contiguous() if n in names else v for n, v in a.items()}

    assert not verdicts(a, turned(a)) and not verdicts(a, turned([]))
    for wrong in (squares, oblong):
        assert verdicts(a, turned(wrong)) == dict.fromkeys(squares, "transposed")
    a, one = squares, "layer.1.query.weight"
    assert verdicts(a, turned([one])) == {one: "transposed"}


def test_equal_weights_cannot_be_crossed(verdicts, normal):
    a = {"a.query.bias": torch.zeros(8), "a.key.bias": torch.zeros(8)}
    a |= {"a.query.weight": (w := normal(8, 8)), "a.key.weight": w.clone()}
    assert not verdicts(a, {n.replace("query", "q").replace("key", "k"): a[n] for n in reversed(a)})


@pytest.mark.parametrize(
    "names",
    [
        "input_layernorm:attention_norm post_attention_layernorm:ffn_norm "
        "self_attn.q_proj:attention.wq self_attn.k_proj:attention.wk self_attn.o_proj:attention.wo",
        "attention.output.dense:self_attn.out_proj attention.output.LayerNorm:norm1 "
        "intermediate.dense:linear1 output.dense:linear2 output.LayerNorm:norm2",
        "attn.key:self_attn.k_proj cross_attn.key:encoder_attn.k_proj attn_ln:self_attn_layer_norm "
        "cross_attn_ln:encoder_attn_layer_norm mlp_ln:final_layer_norm mlp.0:fc1 mlp.2:fc2",
    ],
    ids=["llama", "bert", "whisper"],
)
def test_the_names_of_real_conversions_raise_no_alarm(verdicts, stack, names):
    pairs = [each.split(":") for each in names.split()]
    pairs = [[f"{name}.{leaf}" for name in pair] for pair in pairs for leaf in ("weight", "bias")]
    a = stack([old for old, _ in pairs], 8)
    b = renamed(a, pairs)
    assert not verdicts(a, b) and not verdicts(b, a)


def test_an_exchange_that_no_name_could_show_is_pointed_out(diff, stack):
    names = {"gate_proj": "w1", "up_proj": "w3", "q_proj": "wq", "k_proj": "wk"}
    names = [(f"{old}.weight", f"{new}.weight") for old, new in names.items()]
    a = stack([old for old, _ in names], 8, 8)
    b = renamed(a, names)
    doubtful = {
        name.split(".")[2] for name, t in diff(a, b).tensors.items() if t["interchangeable"]
    }
    assert doubtful == {"gate_proj", "up_proj"}
    assert "paired by value alone" in " ".join(diff(a, b).out.split())
    assert weights(a, b).notes[-1] == (
        "paired by value alone, so an exchange would not show: "
        "layer.0.gate_proj.weight -> h.0.w1.weight, layer.0.up_proj.weight -> h.0.w3.weight"
    )
