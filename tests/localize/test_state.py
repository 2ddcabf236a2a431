"""Models that change as they run: each run starts alike, and a check leaves them as they were."""

import copy
import functools
import signal
import types

import pytest
import torch
from torch import nn

from pytest_parity import Parity
from pytest_parity.backends.local import LocalModel
from tests.localize import ports
from tests.localize.ports import WIDTH, Calling, X, bisect, linears, places

LARGE = 1 << 19


def stage(reference, candidate, inputs=X):
    return Parity().stage("s", reference, candidate, inputs=inputs)


def holder(kind):
    """A model with somewhere to remember its inputs, and the function that finds that tensor."""
    model, memory = Calling(None, **linears("a")), torch.zeros(LARGE if "large" in kind else WIDTH)
    if "buffer" in kind:
        model.register_buffer("memory", memory, persistent="non-persistent" not in kind)
    elif "parameter" in kind:
        model.memory = nn.Parameter(memory)
    elif kind == "attribute":
        model.memory = memory
    else:
        model.cache = types.SimpleNamespace(layers=[types.SimpleNamespace(memory=memory)])
    return model, lambda: (model.cache.layers[0] if kind == "object" else model).memory


KINDS = ["buffer", "large buffer", "non-persistent buffer", "parameter", "large parameter"]
KINDS += ["attribute", "object"]
WRITES = {
    "in place": lambda memory, new: memory.data[:WIDTH].add_(new),
    "by index": lambda memory, new: memory.__setitem__(slice(WIDTH), memory[:WIDTH] + new),
    "by rebinding": lambda memory, new: setattr(memory, "data", memory.data + new.mean()),
}


@pytest.mark.parametrize("check", [bisect, stage])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_streaming_port_passes_and_keeps_its_state(check, write, kind):
    def streaming(split, leak=1.0):
        model, memory = holder(kind)

        def forward(m, x):
            weight = m.a.weight  # the same sum, in another order for each split
            y = x[..., split:] @ weight[:, split:].T + x[..., :split] @ weight[:, :split].T
            y = y + memory()[:WIDTH] + 1
            WRITES[write](memory(), y.mean((0, 1)) * leak)
            return y + memory()[:WIDTH]

        model.code = forward
        return model, memory

    (reference, ref_memory), (candidate, cand_memory) = streaming(0), streaming(16)
    assert (result := check(reference, candidate)), result
    assert not ref_memory().any() and not cand_memory().any()
    assert not check(reference, streaming(16, leak=1.01)[0])


class Rescaling(nn.Module):
    """As RWKV does on its first call in eval mode."""

    def __init__(self):
        super().__init__()
        self.a, self.ready, self.seen = linears("a")["a"], False, []
        self.register_buffer("table", torch.zeros(WIDTH))

    def forward(self, x):
        if not self.ready:
            self.a.weight.div_(2)
            self.table.copy_(torch.arange(WIDTH).sin())
            self.ready = True
        self.seen.append(len(x))
        return self.a(x) + self.table * len(self.seen)


@pytest.mark.parametrize("check", [bisect, stage])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_a_first_call_sets_up_is_undone_with_its_flag(check, dtype):
    reference = Rescaling().eval()
    assert check(reference, Rescaling().eval().to(dtype))
    with torch.no_grad():
        assert torch.equal(reference(X), Rescaling()(X))


def test_a_write_that_cannot_be_undone_keeps_its_flag_too():
    def forward(m, x):
        if not m.ready:
            torch.div(m.a.weight, 2, out=m.a.weight)
            m.ready = True
        return m.a(x)

    reference, candidate, fresh = (Calling(forward, ready=False, **linears("a")) for _ in range(3))
    assert stage(reference, candidate)
    with torch.no_grad():
        assert torch.equal(reference(X), fresh(X))


@pytest.mark.parametrize("kind", ["buffer", "object"])
def test_state_that_is_returned_is_compared_as_the_run_left_it(kind):
    def returning(gain):
        model, memory = holder(kind)

        def forward(m, x):
            memory().copy_(m.a(x)[0, 0] * gain)
            return m.cache if kind == "object" else memory()

        model.code = forward
        return model

    assert bisect(returning(1.0), returning(1.0))
    assert not bisect(returning(1.0), returning(1.01))


def test_a_fault_in_a_stateful_port_is_placed():
    candidate = Rescaling().eval()
    candidate.a.bias.data += 0.01
    assert places(bisect(Rescaling().eval(), candidate)) == ["a"]


@pytest.mark.parametrize("write", [1, 2])
def test_ctrl_c_at_any_write_leaves_no_weight_rounded(monkeypatch, write):
    reference, candidate = ports.reference(), ports.candidate().bfloat16()
    true_write, writes = LocalModel.write, []

    def interrupted(self, name, tensor):
        writes.append(name)
        if writes.count(writes[0]) == write and name == writes[0]:
            signal.raise_signal(signal.SIGINT)
        return true_write(self, name, tensor)

    monkeypatch.setattr(LocalModel, "write", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            bisect(reference, candidate)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    expected = ports.reference().state_dict()
    torch.testing.assert_close(reference.state_dict(), expected, atol=0, rtol=0)


def test_a_table_in_a_cache_outside_the_model_is_not_left_with_the_references_values():
    def positioned(base):
        table = functools.lru_cache(lambda: (torch.arange(64.0)[:, None] / base).sin())
        part = Calling(lambda m, x: table()[:7])
        return Calling(lambda m, x: m.a(x + m.table(x)), table=part, **linears("a"))

    reference, candidate = positioned(10), positioned(11)
    for _ in range(2):
        assert places(bisect(reference, candidate)) == ["table"]
    assert torch.equal(candidate(X), positioned(11)(X))


def test_torch_itself_is_as_it_was():
    before = dict(vars(torch.Tensor)), torch.autocast.__enter__, torch.finfo
    assert bisect(ports.reference(), ports.candidate().bfloat16())
    assert (dict(vars(torch.Tensor)), torch.autocast.__enter__, torch.finfo) == before


def test_a_cache_that_is_written_through_a_view_is_left_outside_autograd():
    def forward(model, x):
        return model.b(model.keys[:2].index_copy_(1, torch.arange(7), model.a(x))[:, :7])

    reference = Calling(forward, **linears("ab"))
    reference.register_buffer("keys", torch.zeros(2, 9, WIDTH), persistent=False)
    candidate = copy.deepcopy(reference)
    candidate.b.weight.data *= 1.05
    assert places(bisect(reference, candidate)) == ["b"]
    assert not reference.keys.requires_grad and not copy.deepcopy(reference).keys.any()
