"""What a port in progress needs: seeds, pipelines, state in arguments, and how far it agrees."""

import copy
import sys

import numpy as np
import pytest
import torch
from torch import nn

from pytest_parity import Parity, UsageError, load
from pytest_parity.sides.recordings.recorder import Recorder
from pytest_parity.sides.recordings.replayer import Replayer
from pytest_parity.sides.recordings.script import Subject
from pytest_parity.sides.specs import Spec
from tests.checks.in_progress import Decoder, Pipeline, Sampler, Stack

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(1))
IDS = torch.arange(18).view(2, 9)


@pytest.fixture(scope="module")
def remote():
    """One worker, which builds each model on request."""
    return load("py:tests.checks.in_progress:builders", python=sys.executable)


def places(check):
    return [finding.candidate for finding in check.findings]


class TestSeed:
    def test_without_one_the_report_asks_for_it(self):
        (finding,) = Parity().bisect(Sampler(), Sampler(), inputs=X).findings
        assert finding.cause == "sampling" and "seed=0" in finding.message

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_a_copy_passes_and_a_fault_is_placed(self, dtype):
        candidate, state = Sampler().to(dtype), torch.get_rng_state()
        assert (check := Parity().bisect(Sampler(), candidate, inputs=X, seed=3)), check
        candidate.decode.bias.data += 0.1
        assert places(Parity().bisect(Sampler(), candidate, inputs=X, seed=3)) == ["decode"]
        assert torch.equal(state, torch.get_rng_state())

    def test_it_reaches_another_interpreter(self, remote):
        assert (check := Parity().bisect(remote["Sampler"](), Sampler(), inputs=X, seed=0)), check

    def test_stage_takes_one_for_plain_functions(self):
        def noisy(x):
            return x + np.random.normal(size=x.shape)

        assert Parity().stage("a", noisy, lambda x: noisy(x), inputs=X.numpy(), seed=1)
        with pytest.raises(UsageError, match="is no seed"):
            Parity().stage("a", noisy, noisy, inputs=X.numpy(), seed="1")

    @pytest.mark.slow
    def test_it_reaches_the_generators_of_keras_layers(self):
        import keras

        def build():
            x = keras.Input((8,))
            return keras.Model(x, keras.layers.GaussianNoise(1.0)(x, training=True))

        def call(model, x):
            return model(x, training=True)

        options = {"inputs": X.numpy(), "ref_call": call, "cand_call": call}
        assert not Parity().bisect(build(), build(), **options)
        assert Parity().bisect(build(), build(), **options, seed=0)


def test_a_pipeline_is_bisected_across_its_models(remote):
    candidate = Pipeline()
    for reference in (Pipeline(), remote["Pipeline"]()):
        assert (check := Parity().bisect(reference, Pipeline(), inputs=X)), check
        candidate.parts["last"].bias.data += 0.1
        assert places(Parity().bisect(reference, candidate, inputs=X)) == ["parts_last"]


class TestArgumentsThatAModelChanges:
    @staticmethod
    def use(model):
        kept, total = torch.ones(1), torch.zeros(1)
        state = {"kept": kept, "stale": 1, "steps": (steps := [])}
        outputs = [model(torch.tensor([[token]]), state, total) for token in (2, 5)]
        assert state.keys() == {"kept", "steps", "sum"} and state["kept"] is kept
        assert state["steps"] is steps and steps == [2, 5] and total.item() == 2
        return outputs[-1]

    def test_they_change_for_the_caller(self, remote):
        assert torch.equal(self.use(remote["Decoder"]()), self.use(Decoder()).detach())

    @pytest.mark.parametrize("far", [False, True])
    def test_a_recording_does_the_same(self, remote, tmp_path, far):
        subject = Subject(tmp_path / "__parity__/t/t.json", tmp_path, "t", Spec.parse("py:a:b"))
        recorder = Recorder(subject, remote["Decoder"]() if far else Decoder(), 10**6)
        live = self.use(recorder.model)
        recorder.save()
        assert torch.equal(self.use(Replayer(subject).model), live)


class TestAHalfWrittenPort:
    @staticmethod
    def bisect(**how):
        reference, candidate = Stack(), Stack(**how)
        candidate.load_state_dict(copy.deepcopy(reference.state_dict()), strict=False)
        return Parity().bisect(reference, candidate, inputs=IDS)

    @pytest.mark.parametrize("unwritten", [False, True])
    def test_says_how_far_it_agrees_and_what_is_next(self, unwritten):
        check = self.bisect(depth=1, head=False, unwritten=unwritten)
        assert not check and "agrees through `layers.0`" in str(check).splitlines()[0]
        assert check.findings[0].cause == "incomplete"
        assert "next in the reference: layers.1 (Sequential)" in check.findings[0].message

    def test_also_if_it_has_its_head_already(self):
        assert "agrees through `layers.0`" in " ".join(self.bisect(depth=1).findings[0].details)

    def test_a_fault_in_what_is_written_comes_first(self):
        reference, candidate = Stack(), Stack(depth=1, head=False)
        candidate.load_state_dict(reference.state_dict(), strict=False)
        candidate.layers[0][1] = nn.Tanh()
        assert places(Parity().bisect(reference, candidate, inputs=IDS))[0] == "layers.0.1"
