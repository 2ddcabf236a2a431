"""`stage`: how the two sides are run, and what is left of them afterwards."""

import collections.abc
import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from pytest_parity import Parity, UsageError

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))


def stage(ref, cand, **how):
    return Parity().stage("x", ref, cand, **how)


def echo(*args, **kwargs):
    return args, kwargs


@pytest.mark.parametrize(
    ("inputs", "seen"),
    [
        ((1, 2), ((1, 2), {})),
        ([1, 2], (([1, 2],), {})),
        ({"a": 1}, ((), {"a": 1})),
        (collections.UserDict(a=1), ((), {"a": 1})),
        (torch.Size([1, 2]), ((torch.Size([1, 2]),), {})),
        (0, ((0,), {})),
        ((), ((), {})),
        (None, (("shared",), {"self": 1})),
    ],
)
def test_how_inputs_become_arguments(inputs, seen):
    parity = Parity()
    parity.inputs("shared", self=1)
    check = parity.stage("x", echo, echo, inputs=inputs)
    assert check.ref == check.cand == seen


def test_a_stage_that_passes_a_given_tolerance_calls_each_side_once_without_gradients():
    calls = []

    def side(x):
        calls.append((torch.is_grad_enabled(), torch.is_inference_mode_enabled()))
        return x + len(calls) * 1e-6

    assert stage(side, lambda x: side(x), inputs=X, atol=1e-3)
    assert calls == [(False, False)] * 2


def test_outputs_feed_a_later_stage():
    first = stage(torch.exp, np.exp, inputs=X)
    assert (type(first.ref), type(first.cand)) == (torch.Tensor, np.ndarray)
    assert stage(torch.log, np.log, inputs=first.ref)


class Batch(collections.abc.MutableMapping):
    def __init__(self, **items):
        self.store = items

    def __getitem__(self, key):
        return self.store[key]

    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


@pytest.mark.parametrize("kind", [dict, Batch, collections.UserDict])
def test_a_side_that_changes_its_input_reaches_neither_the_other_nor_the_caller(kind):
    x = X.clone()
    batch = kind(x=x)
    assert stage(lambda b: b.pop("x").mul_(2), lambda b: b["x"] * 2, inputs=(batch,))
    assert batch["x"] is x and torch.equal(x, X)


def test_one_tensor_given_twice_stays_one():
    assert stage(lambda q, k: q is k, lambda q, k: True, inputs=(X, X))


def test_an_output_is_kept_before_the_other_side_can_write_to_it():
    shared = torch.zeros(4, 16)
    assert not stage(shared.copy_, lambda x: shared.copy_(x).relu_(), inputs=X, atol=1e-3)
    assert stage(shared.copy_, lambda x: (shared.relu_(), x)[1], inputs=X, atol=0)


def test_a_subclass_of_ndarray_keeps_its_behaviour_in_every_run():
    masked = np.ma.masked_less(X.numpy(), 0)
    check = stage(np.mean, lambda x: x.compressed()[::-1].cumsum()[-1] / x.count(), inputs=masked)
    assert check and check.ref == masked.mean()

    with pytest.warns(PendingDeprecationWarning):
        square = np.matrix(X[:, :4].numpy())
    check = stage(lambda m: m * m, lambda m: np.asarray(m * 3) @ np.asarray(m) / 3, inputs=square)
    assert check and check.rows[0].allowed.source == "measured"


def test_a_side_against_itself_is_noted():
    model = nn.Linear(16, 2)
    assert stage(model, model, inputs=X).notes == ("both sides are the very same callable",)
    assert "same callable" in stage(model.forward, model.forward, inputs=X).notes[0]
    assert "same model" in stage(model, lambda x: model(x), inputs=X).notes[0]
    assert stage(model, copy.deepcopy(model), inputs=X).notes == ()


def test_a_candidate_that_patches_the_reference_does_not_widen_its_limit():
    gain = [1.0]

    def cand(x):
        gain[0] = 1.0001
        return x * gain[0]

    check = stage(lambda x: x * gain[0], cand, inputs=X)
    assert not check and "two runs of the reference differ" in check.findings[0].message


@pytest.mark.parametrize("sides", [["reference"], ["candidate"], ["reference", "candidate"]])
def test_a_side_that_raises_is_a_failed_check_with_its_traceback(sides):
    def broken(x):
        return x @ x

    ref, cand = (broken if side in sides else torch.relu for side in ("reference", "candidate"))
    check = stage(ref, cand, inputs=X)
    assert not check
    both = "both sides raised the same RuntimeError; check the inputs and the call"
    alone = f"the {sides[0]} raised RuntimeError"
    assert [f.message for f in check.findings] == [both if len(sides) == 2 else alone]
    details = "\n".join(check.findings[0].details)
    assert "return x @ x" in details and "pytest_parity" not in details


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ({"cand": X}, "the candidate is a Tensor.*use parity.compare"),
        ({"inputs": iter([1])}, "a generator can feed only one side"),
        ({"frameworks": "torch"}, "one name for each side"),
        ({"frameworks": ("torch", "kears")}, "did you mean 'keras'"),
        ({"inputs": torch.ones(2, device="meta")}, "meta device has no values"),
    ],
)
def test_bad_input(how, said):
    with pytest.raises(UsageError, match=said):
        stage(**{"ref": echo, "cand": echo, **how})


class Restless(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self, ending):
        super().__init__()
        self.ending = ending
        self.table = nn.Embedding(4, 16, max_norm=1)
        self.norm, self.drop = nn.BatchNorm1d(16), nn.Dropout()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("last", torch.zeros(4, 16))
        self.eval().norm.train()

    def forward(self, x):
        self.calls += 1
        self.last = x
        x = self.drop.train()(self.norm(x + self.table(torch.arange(4))))
        if self.ending:
            raise self.ending
        return x + random.random() + np.random.rand()


def everything(*models):
    modules = [module for model in models for module in model.modules()]
    return (
        [{k: (v.dtype, v.tolist()) for k, v in m.state_dict().items()} for m in models],
        [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in modules],
        len(nn.modules.module._global_forward_pre_hooks),
        (torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state()[1:3])),
        (torch.get_default_dtype(), torch.is_grad_enabled(), torch.finfo),
    )


@pytest.mark.parametrize("ending", [None, ValueError])
@pytest.mark.parametrize("atol", [None, 1e-3])
def test_no_trace_is_left(ending, atol):
    ref, cand = Restless(None), Restless(ending)
    before = everything(ref, cand)
    assert not stage(ref, lambda x: cand(x), inputs=X, atol=atol)
    assert everything(ref, cand) == before


def test_no_trace_is_left_by_ctrl_c_in_the_float64_run():
    def interrupted(x):
        if ref(x).dtype == torch.float64:
            raise KeyboardInterrupt
        return x

    ref = Restless(None)
    before = everything(ref)
    with pytest.raises(KeyboardInterrupt):
        stage(interrupted, torch.tanh, inputs=X)
    assert everything(ref) == before


def test_lazy_modules_still_work_afterwards():
    lazy = nn.LazyBatchNorm1d(affine=False)
    assert stage(lazy, lazy.forward, inputs=X)
    assert lazy(X).shape == X.shape


@pytest.mark.slow
class TestTransformers:
    @pytest.fixture
    def models(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 50}
        config = LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
        torch.manual_seed(0)
        ref = LlamaForCausalLM(config).eval()
        cand = copy.deepcopy(ref)
        cand.set_attn_implementation("eager")
        return ref, cand

    @pytest.fixture
    def batch(self):
        from transformers import BatchEncoding

        ids = np.arange(24).reshape(2, 12)
        return BatchEncoding({"input_ids": ids, "attention_mask": np.ones_like(ids)})

    def test_a_batch_encoding_goes_in_and_a_cache_comes_out(self, models, batch):
        check = stage(*models, inputs=batch)
        assert check, str(check)
        assert {"logits", "cache.layers.1.keys"} <= {row.path for row in check.rows}
        assert check.ref.logits.shape == (2, 12, 50)
        assert type(batch.input_ids) is np.ndarray

    def test_a_fault_in_the_cache_alone_is_found(self, models, batch):
        def spoilt(encoding):
            output = models[1](encoding.input_ids)
            output.cache.layers[1].values *= 1.01
            return output

        check = stage(lambda encoding: models[0](**encoding), spoilt, inputs=(batch,))
        assert [f.candidate for f in check.findings] == ["cache.layers.1.values"]

    def test_each_run_gets_its_own_cache(self, models):
        with torch.no_grad():
            cache = models[0](torch.arange(5)[None]).cache
        assert stage(*models, inputs={"input_ids": torch.tensor([[7]]), "cache": cache})
        assert cache.get_seq_length() == 5
