"""`transfer` with inputs: each doubt is settled by running, and its script gives the same bytes."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from fixtures.small_nets import HEADS, D, Net, attend, dense, heads, matrix, rotated, trained
from pytest_parity import UsageError, transfer


def attention(names="abc", turn=lambda x: x, scale=1.0):
    def compute(m, x):
        q, k, v = (heads(getattr(m, name)(x)) for name in names)
        return m.o(attend(turn(q) * scale, turn(k), v))

    return Net(compute, **{name: dense() for name in sorted(names)}, o=dense())


def fused(split):
    return Net(lambda m, x: m.out(attend(*split(m.packed(x)))), packed=dense(D, 3 * D), out=dense())


def gated(first, second):
    parts = {name: dense(D, 24) for name in sorted([first, second])}
    return Net(
        lambda m, x: m.down(F.silu(getattr(m, first)(x)) * getattr(m, second)(x)),
        **parts,
        down=dense(24),
    )


def listed_blocks(count=3):
    def compute(m, x):
        for block in m.blocks:
            x = x + block(x).tanh()
        return x

    return Net(compute, blocks=nn.ModuleList(dense(bias=False) for _ in range(count)))


def scanned():
    def compute(m, x):
        for kernel in m.kernels:
            x = x + (x @ kernel).tanh()
        return x

    return Net(compute, kernels=matrix(3, D, D))


def rms(offset):
    norm = Net(lambda m, x: F.rms_norm(x, (D,)) * (offset + m.weight), weight=matrix(D))
    return nn.Sequential(dense(), norm, dense(D, 5))


def language_model(tied, types=False):
    def compute(m, x):
        ids = (x[..., 0] * 1000).long() % 30
        extra = m.types(torch.zeros_like(ids)) if types else 0
        return m.head(m.mix(m.table(ids) + extra).tanh())

    more = {"types": nn.Embedding(2, D)} if types else {}
    model = Net(compute, table=nn.Embedding(30, D), **more, mix=dense(), head=dense(D, 30, False))
    if tied:
        model.head.weight = model.table.weight
    return model


def flattening(channels_last):
    def compute(m, x):
        maps = m.conv(x).relu()
        return m.fc((maps.transpose(1, 2) if channels_last else maps).flatten(1))

    return Net(compute, conv=nn.Conv1d(7, 5, 3), fc=dense(5 * (D - 2), 3))


def by_head(packed):
    return (part.transpose(1, 2) for part in packed.unflatten(-1, (HEADS, 3, -1)).unbind(-2))


def recurrent(name):
    layer = nn.LSTM(D, D, 2, batch_first=True, bidirectional=True)
    return Net(lambda m, x: getattr(m, name)(x)[0], **{name: layer})


PAIRS = {
    "parallel branches": lambda: (gated("w1", "w3"), gated("w3", "w1")),
    "query, key and value": lambda: (attention("abc"), attention("cab")),
    "a square matrix": lambda: (
        nn.Sequential(dense(bias=False), nn.Tanh(), dense(D, 3)),
        Net(lambda m, x: m.fc((x @ m.w).tanh()), w=matrix(D, D), fc=dense(D, 3)),
    ),
    "fused in another order": lambda: (
        attention(),
        fused(lambda p: [heads(p.chunk(3, -1)[n]) for n in (2, 0, 1)]),
    ),
    "fused by head": lambda: (attention(), fused(by_head)),
    "split by head": lambda: (fused(by_head), attention()),
    "the rows of RoPE": lambda: (
        attention(turn=lambda x: rotated(x, True)),
        attention(turn=lambda x: rotated(x, False)),
    ),
    "a folded scale": lambda: (attention(scale=0.5), attention()),
    "blocks to a stack": lambda: (listed_blocks(), scanned()),
    "a stack to blocks": lambda: (scanned(), listed_blocks()),
    "one plus the gain": lambda: (rms(1), rms(0)),
    "the gain less one": lambda: (rms(0), rms(1)),
    "tied in the source": lambda: (language_model(True), language_model(False)),
    "a table of zeros": lambda: (language_model(False), language_model(False, types=True)),
    "a folded batch norm": lambda: (
        nn.Sequential(nn.Conv1d(7, 5, 3), nn.BatchNorm1d(5), nn.ReLU(), nn.Conv1d(5, 2, 1)),
        nn.Sequential(nn.Conv1d(7, 5, 3), nn.ReLU(), nn.Conv1d(5, 2, 1)),
    ),
    "channels last": lambda: (flattening(False), flattening(True)),
    "recurrent": lambda: (recurrent("lstm"), recurrent("rnn")),
    "bfloat16": lambda: (gated("w1", "w3").bfloat16(), gated("w3", "w1").bfloat16()),
}


@pytest.mark.parametrize("name", PAIRS)
def test_converts_and_the_script_gives_the_same_bytes(name, run_script, tmp_path):
    source, target = map(trained, PAIRS[name]())
    x, unseen = torch.randn(2, 2, 7, D).to(next(source.parameters()).dtype)
    result = transfer(source, target, inputs=x)
    torch.testing.assert_close(target(unseen), source(unseen), atol=1e-4, rtol=1e-4)
    assert "checked: the outputs agree" in str(result)

    result.script(tmp_path / "convert.py")
    done, written = run_script(tmp_path / "convert.py", source.state_dict())
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(written, dict(target.state_dict()), atol=0, rtol=0)


def experts(names):
    def compute(m, x):
        chosen, out = (m.router(x) * torch.tensor([1, 1, 0, 0])).abs().argmax(-1), x * 0
        for number, expert in enumerate(m.experts):
            if (rows := chosen == number).any():
                out[rows] = expert(x[rows])
        return out

    return Net(compute, router=dense(D, 4), experts=nn.ModuleList(gated(*names) for _ in range(4)))


def test_an_expert_that_is_never_chosen_follows_its_siblings():
    source, target = trained(experts(["w1", "w3"])), experts(["w3", "w1"]).eval()
    result = transfer(source, target, inputs=torch.randn(2, 9, D))
    assert result["experts.3.w3.weight"] == ("experts.3.w1.weight",)
    assert torch.equal(target.experts[3].w3.weight, source.experts[3].w1.weight)
    assert "12 that no output showed follow their siblings" in str(result)


def refusal(source, target, inputs):
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(UsageError) as caught:
        transfer(trained(source), target.eval(), inputs=inputs)
    torch.testing.assert_close(target.state_dict(), before, atol=0, rtol=0)
    return " ".join(str(caught.value).split())


def llama(**changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        **sizes | {"num_hidden_layers": 2, "vocab_size": 50} | changes
    )
    return transformers.LlamaForCausalLM(config)


SETTINGS = [{"hidden_act": "gelu"}, {"rms_norm_eps": 1e-2}, {"rms_norm_eps": 1e-5}]


@pytest.mark.parametrize("setting", [*SETTINGS, {"rope_theta": 100.0}], ids=str)
def test_a_wrong_setting_is_named_and_no_weight_makes_up_for_it(setting):
    said = refusal(llama(), llama(**setting), torch.randint(50, (2, 9)))
    assert "the target is as it was" in said and f"{next(iter(setting))}=" in said
    assert "weight-differs" not in said


def test_a_setting_that_this_input_does_not_show_is_noted():
    source, target = trained(llama()), llama(max_position_embeddings=64).eval()
    result = transfer(source, target, inputs=torch.randint(50, (2, 9)))
    assert "the configs differ in max_position_embeddings" in str(result)
    assert "inv_freq" not in str(result)


def test_a_missing_block_comes_first():
    assert "3 blocks against 2" in refusal(listed_blocks(3), listed_blocks(2), torch.randn(2, 7, D))


def test_a_target_that_ties_two_different_weights_is_refused():
    assert "untie" in refusal(language_model(False), language_model(True), torch.randn(2, 7, D))


def test_with_no_inputs_the_result_says_that_it_is_unchecked():
    assert "\nunchecked: " in str(transfer(listed_blocks(), listed_blocks()))


def test_a_rule_stands_though_running_would_choose_otherwise():
    source, target = trained(gated("w1", "w3")), gated("w3", "w1")
    with pytest.raises(UsageError, match="no conversion makes the outputs agree"):
        transfer(source, target, inputs=torch.randn(2, D), rules={"w1": "w1", "w3": "w3"})


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"ref_call": lambda m, x: m(x)}, "give inputs= too"),
        ({"inputs": torch.zeros(2, 3)}, "the source raised on these inputs"),
    ],
)
def test_bad_arguments(arguments, said):
    with pytest.raises(UsageError, match=said):
        transfer(listed_blocks(), listed_blocks(), **arguments)
