"""Inputs that a model can do without, and that a port may therefore lose unseen."""

import copy
import functools

import pytest
import torch
import transformers as tf
from torch import nn

from fixtures.folders import TEXT, bart, decoder, trained
from pytest_parity import Parity


def ignoring(model, name):
    """A port that still takes the input."""
    forward = type(model).forward

    @functools.wraps(forward)
    def without(self, *args, **kwargs):
        kwargs.pop(name, None)
        return forward(self, *args, **kwargs)

    port = copy.deepcopy(model)
    port.__class__ = type("Port", (type(model),), {"forward": without})
    return port


def checked(reference, candidate, **options):
    """Whether the two differ, and the names of the gaps."""
    checks = Parity().check(reference, candidate, budget=0, **options)
    return any(c.differs for c in checks), [gap.name for c in checks for gap in c.gaps]


@pytest.mark.parametrize(
    ("build", "name"), [(decoder, "position_ids"), (bart, "decoder_attention_mask")]
)
def test_one_that_can_be_made_is_tried(build, name):
    model = build()
    assert checked(model, ignoring(model, name)) == (True, [])
    assert checked(model, ignoring(model, "labels")) == (False, [])


def test_one_that_cannot_be_made_is_a_gap_in_other_code():
    model = trained(tf.LayoutLMModel, tf.LayoutLMConfig(**TEXT))
    assert checked(model, copy.deepcopy(model)) == (False, [])
    port = ignoring(model, "bbox")
    assert checked(model, port) == (False, ["untried:bbox"])
    inputs = {"input_ids": torch.tensor([[5, 6]]), "bbox": torch.tensor([[[1, 2, 3, 4]] * 2])}
    assert checked(model, port, inputs=inputs)[0]


class Plain(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask=None):
        return self.model(input_ids, attention_mask).logits


class WithCache(Plain):
    def forward(self, input_ids, attention_mask=None, kv_cache=None):
        return super().forward(input_ids, attention_mask)


def test_a_cache_that_no_convention_can_step():
    assert checked(decoder(), Plain(decoder())) == (False, [])
    assert checked(decoder(), WithCache(decoder())) == (False, ["decoding"])


@pytest.mark.slow
class TestADenoiser:
    @pytest.fixture
    def unet(self):
        import diffusers

        sizes = {"block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1}
        sizes |= {"sample_size": 4, "cross_attention_dim": 8, "attention_head_dim": 2}
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        return trained(lambda given: diffusers.UNet2DConditionModel(**given), sizes | blocks)

    def test_that_ignores_the_mask_of_its_text(self, unet):
        assert checked(unet, ignoring(unet, "encoder_attention_mask"))[0]

    def test_needs_no_such_mask_where_no_pipeline_passes_one(self, unet):
        class Port(Plain):
            def forward(self, sample, timestep, encoder_hidden_states):
                return self.model(sample, timestep, encoder_hidden_states).sample

        assert checked(unet, Port(copy.deepcopy(unet))) == (False, [])
        # A UNet of another class may have a pipeline that passes it, as AudioLDM 2's has.
        port = Port(copy.deepcopy(unet))
        unet.__class__ = type("MaskedUNet", (type(unet),), {})
        assert checked(unet, port) == (False, ["input:encoder_attention_mask"])

    def test_with_fused_layers_may_keep_the_old_ones(self, unet):
        port = copy.deepcopy(unet)
        port.fuse_qkv_projections()
        assert checked(unet, port) == (False, [])
