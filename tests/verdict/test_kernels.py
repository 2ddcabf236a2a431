"""Two sides with the same code and other kernels."""

import pytest
import torch

from benchmarks.zoo.architectures import Architecture
from benchmarks.zoo.towers import whole_zoo
from pytest_parity import Parity
from pytest_parity.backends.torch.code import code_of

ESM = Architecture("esm")  # only `predict_contacts` runs its contact head


def gaps(reference, candidate):
    checks = Parity().check(reference, candidate, budget=0)
    assert not any(check.differs for check in checks)
    return [gap.name for gap in checks[0].gaps]


def test_a_part_that_calls_no_kernel_is_the_same_code():
    assert gaps(ESM.build(), ESM.build(eager=True)) == []


def test_but_not_if_it_was_set_up_otherwise():
    candidate = ESM.build(eager=True)
    candidate.esm.contact_head.activation = torch.nn.Tanh()
    assert gaps(ESM.build(), candidate) == ["unreached:esm.contact_head"]


def test_a_part_that_calls_one_is_still_a_gap():
    models = ESM.build(), ESM.build(eager=True)
    for model in models:
        torch.manual_seed(0)
        model.further = type(model.esm.encoder.layer[0])(model.config).eval()
    assert gaps(*models) == ["unreached:further"]


def test_code_is_read_through_the_decorator_of_another_package():
    def layer(factor):
        class Scaled(torch.nn.Module):
            @torch.no_grad()
            def forward(self, x):
                return x * factor * self.gain

        return code_of(Scaled())

    assert "gain" in layer(2).read_in_runs and layer(2).program != layer(3).program


@pytest.mark.parametrize("name", ["moonshine", "parakeet_rnnt"])
def test_a_decoder_of_sound_is_stepped_under_another_kernel(name):
    """One needs its encoder's mask at each step, and the other has logits for each frame."""
    model = Architecture(name)
    assert gaps(model.build(), model.build(eager=True)) == []


def test_a_model_that_draws_its_own_ids_is_given_a_seed():
    """A model of diffusion over text starts from a random canvas."""
    architecture = whole_zoo()["diffusion_gemma"]
    reference, candidate = architecture.build(), architecture.build(eager=True)
    checks = Parity().check(reference, candidate, budget=0)
    assert not any(check.differs for check in checks), checks[0]
    assert "both sides sample from one seed" in checks[0].notes
