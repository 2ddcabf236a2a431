"""An export on onnxruntime's CUDA provider, which takes products in TF32 unless told not to."""

import pytest
import torch

from pytest_parity import Parity, load
from pytest_parity.backends.onnx import providers
from tests.bounds.ported import WRONG_EPSILON, X, assert_told_apart, call, original
from tests.bounds.test_onnx import export
from tests.devices.accelerators import CPU, CUDA, onnx_provider
from tests.localize.ports import scaled

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def loaded(model, path, **cuda_options):
    provider = onnx_provider()
    options = cuda_options if provider == CUDA else {}
    return load(f"onnx:{export(model, path)}", providers=[(provider, options)])


def assert_tf32_is_noise(right, wrong):
    """`wrong` has a last layer that is 5% too large."""
    parity, reference = Parity(), original()
    parity.inputs(X)
    assert parity.stage("y", reference, lambda x: call(right, x)), parity.report()
    assert parity.bisect(reference, right, cand_call=call), parity.report()
    assert all(bool(check.caveats) == right.uses_tf32 for check in parity.checks)
    assert [f.reference for f in parity.bisect(reference, wrong, cand_call=call).findings] == ["2"]


def test_with_tf32_off_a_faint_fault_is_placed(tmp_path):
    right = loaded(original(), tmp_path / "right.onnx", use_tf32=0)
    assert not right.uses_tf32
    assert_told_apart(right, loaded(original(WRONG_EPSILON), tmp_path / "wrong.onnx", use_tf32=0))


def test_with_the_providers_defaults(tmp_path):
    right = loaded(original(), tmp_path / "right.onnx")
    assert right.uses_tf32 == (onnx_provider() == CUDA)
    assert_tf32_is_noise(right, loaded(scaled(original(), "2", 1.05), tmp_path / "wrong.onnx"))


def test_with_tf32_imitated_by_rounding(tmp_path):
    def rounding(model):
        for layer in model[::2]:
            layer.register_forward_pre_hook(lambda module, args: args[0].to(torch.float16).float())
        return model

    right = loaded(rounding(original()), tmp_path / "right.onnx", use_tf32=0)
    wrong = loaded(rounding(scaled(original(), "2", 1.05)), tmp_path / "wrong.onnx", use_tf32=0)
    assert not Parity().stage("y", original(), lambda x: call(right, x), inputs=X)
    right.uses_tf32 = wrong.uses_tf32 = True
    assert_tf32_is_noise(right, wrong)


@pytest.mark.parametrize(
    ("started", "expected"),
    [({CPU: {}}, False), ({CUDA: {"use_tf32": "1"}}, True), ({CUDA: {"use_tf32": "0"}}, False)],
)
def test_tf32_is_read_from_the_options_that_a_session_reports(started, expected):
    assert providers.uses_tf32(started) == expected
