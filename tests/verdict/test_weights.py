"""Weights that were left at random, that no run reached, or that only one side has."""

import copy

import pytest
import torch
import transformers as tf
from torch import nn

from fixtures.folders import (
    autoencoder,
    bart,
    bert,
    blind_llava,
    decoder,
    edit,
    rewrite,
    saved,
    trained,
    twins,
)
from pytest_parity import Parity, load

pytestmark = pytest.mark.filterwarnings("ignore:.*left at random")


def names(checks):
    return [gap.name for check in checks for gap in check.gaps if gap.state == "open"]


def without(ending):
    return lambda tensors: {k: v for k, v in tensors.items() if not k.endswith(ending)}


def test_two_checkpoints_of_which_nothing_loads(cli, unsure):
    a, b = twins(decoder())
    rewrite(a, lambda old: {f"_orig_mod.{k}": v for k, v in old.items()})
    rewrite(b, lambda old: {f"_orig_mod.{k}": torch.randn_like(v) for k, v in old.items()})
    unsure([a, b], "unloaded")
    check = Parity().weights(load("hf:a"), load("hf:b"))
    assert check.verdict == "unsure" and {gap.kind for gap in check.gaps} == {"unloaded"}


def test_a_weight_that_both_lack_in_every_block_is_one_gap(cli, unsure):
    for folder in twins(decoder(num_hidden_layers=2)):
        rewrite(folder, without("up_proj.weight"))
    unsure(["a", "b"], "unloaded:model.layers.N.mlp.up_proj")


def test_a_head_that_both_lack_is_a_gap_whatever_was_drawn_before(cli):
    saved("a", bert())
    edit("a/config.json", architectures=["BertForSequenceClassification"])
    models = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        models.append(load("hf:a"))
    assert torch.equal(*(model.classifier.weight for model in models))


def test_a_copy_is_still_unloaded_and_a_model_that_was_filled_is_not(cli):
    whole = decoder()
    rewrite(saved("a", whole), without("lm_head.weight"))
    model = load("hf:a")
    port = copy.deepcopy(model).to(torch.bfloat16)
    assert {gap.side for gap in Parity().check(model, port, budget=0)[0].gaps} == {
        "reference",
        "candidate",
    }
    model.load_state_dict(whole.state_dict())
    assert all(Parity().check(whole, model, budget=0))


@pytest.mark.slow
def test_a_part_of_a_pipeline_that_was_left_at_random(cli, check):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DModel(sample_size=8, **blocks, **sizes)
    for folder in twins(diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())):
        rewrite(folder, without("conv_out.bias"), "unet/diffusion_pytorch_model.safetensors")
    result = check("a", "b")
    assert result.code == 2 and "no values for unet.conv_out.bias" in result.said


def test_a_translator_is_not_a_model_for_question_answering(cli, check):
    a, b = twins(bart())
    edit(b / "config.json", architectures=["BartForQuestionAnswering"])
    result = check(a, b)
    assert result.code == 1 and result.accepts == ["setting:architectures"]
    result = check(a, b, "--accept=setting:architectures")
    assert result.code == 2 and {"unloaded:qa_outputs", "output:logits"} <= {*result.accepts}


class TestATowerThatNoRunReached:
    def test_passes_if_it_is_equal_and_has_the_same_code(self):
        checks = Parity().check(blind_llava(), blind_llava(), budget=0)
        assert all(checks) and not checks[0].gaps and "share their code" in str(checks[0])

    @pytest.mark.parametrize(
        "change",
        [
            lambda layer: setattr(layer.mlp, "activation_fn", nn.ReLU()),
            lambda layer: setattr(layer.layer_norm1, "eps", 0.1),
            lambda layer: setattr(layer.self_attn, "scale", 1.0),
            lambda layer: setattr(layer.mlp, "forward", lambda x: x),
            lambda layer: layer.register_forward_hook(lambda module, args, out: out * 2),
        ],
        ids=["layer", "epsilon", "attribute", "forward", "hook"],
    )
    def test_is_a_gap_once_its_code_differs(self, change):
        port = blind_llava()
        change(port.model.vision_tower.encoder.layers[0])
        assert "unreached:model.vision_tower" in names(
            Parity().check(blind_llava(), port, budget=0)
        )

    def test_is_a_caveat_for_a_check_of_given_inputs(self):
        ids, call = torch.arange(5, 12)[None], lambda model, ids: model(ids).logits
        check = Parity().bisect(
            blind_llava(), blind_llava(), inputs=ids, ref_call=call, cand_call=call
        )
        assert check and [gap.state for gap in check.gaps] == ["caveat"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        # The second layer is read, and never called.
        return nn.functional.linear(self.first(x).tanh(), self.second.weight, self.second.bias)


def net(**extra):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), Block(), nn.Linear(8, 4)).eval()
    for name, part in extra.items():
        setattr(model[1], name, part)
    return model


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(
    "part", [nn.Linear(8, 3), nn.Parameter(torch.randn(5))], ids=["head", "bare"]
)
def test_a_weight_on_one_side_inside_a_block_that_ran(side, part):
    models = [net(), net()]
    models[side] = net(extra=part)
    assert names(Parity().check(*models, budget=0)) == ["lone-weight:N.extra"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_reference_that_shows_no_calls_does_not_vouch_for_an_idle_layer():
    class WithTower(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.tower = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.body(x)

    port = WithTower().eval()
    scripted = torch.jit.script(copy.deepcopy(port))
    checks = Parity().check(scripted, port, inputs={"x": torch.randn(2, 8)}, budget=0)
    assert names(checks) == ["unreached:tower"]


def test_a_weight_that_is_read_without_a_call_was_reached():
    port = net()
    port[0].register_forward_hook(lambda module, args, out: out)  # so that its code is another
    assert all(Parity().check(net(), port, budget=0))


def test_an_unused_layer_with_other_values_is_a_fault():
    reference, port = net(extra=nn.Linear(8, 3)), net(extra=nn.Linear(8, 3))
    port[1].extra.weight.data += 1
    assert "different" in [check.verdict for check in Parity().check(reference, port, budget=0)]


def test_a_table_of_positions_that_is_mostly_zero(cli, check):
    config = tf.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50, n_positions=512)
    model = trained(tf.GPT2LMHeadModel, config)
    saved("a", model)
    model.transformer.wpe.weight.data[64:] = 0
    assert check("a", saved("b", model)).code == 1


def test_a_table_with_a_scale_folded_in_is_vouched_for_by_the_rows_that_were_read():
    def model(folded):
        torch.manual_seed(0)
        table, dense = nn.Embedding(500, 8), nn.Linear(8, 4)
        table.weight.data *= folded
        dense.weight.data /= folded
        return nn.Sequential(table, dense).eval()

    assert all(Parity().check(model(1), model(4), budget=0))
    damaged = model(4)
    damaged[0].weight.data[3] = 0
    assert not all(Parity().check(model(1), damaged, budget=0))


def test_a_runtime_that_shows_no_weights_leaves_a_table_unjudged():
    class Runtime(nn.Module):
        def forward(self, input_ids):
            return {"logits": hidden(input_ids).logits}

    hidden = decoder()
    assert "uncompared" in names(Parity().check(decoder(), Runtime(), budget=0))


class TestTheFirstLayers:
    def test_are_not_the_whole_model(self, cli, unsure, check):
        a, b = twins(decoder(num_hidden_layers=3))
        unsure([a, b, "--layers=2"], "layers")
        assert check(a, b, "--layers=3").code == 0

    def test_do_not_hide_another_depth(self, cli, check):
        a, b = twins(decoder(num_hidden_layers=4))
        edit(b / "config.json", num_hidden_layers=3)
        rewrite(b, lambda old: {k: v for k, v in old.items() if "layers.3." not in k})
        result = check(a, b, "--layers=2", "--accept=layers")
        assert result.code == 1 and "num_hidden_layers is 4 in the reference" in result.said


@pytest.mark.slow
def test_the_decoder_and_the_encoder_of_an_autoencoder_both_run(cli, check):
    assert check(*twins(autoencoder())).code == 0
