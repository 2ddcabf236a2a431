"""The field of a config that repairs a port, on transformers' own models."""

import copy
import json

import pytest
import torch
import transformers

from benchmarks.mutants.pairs import ported
from benchmarks.zoo.architectures import Architecture
from benchmarks.zoo.variants import main_output
from pytest_parity import Parity
from pytest_parity.report.json_report import check_from, to_data


def with_a_setting(name, change):
    architecture = Architecture(name)
    reference = architecture.build()
    config = copy.deepcopy(reference.config)
    change(config)
    port = type(reference)(config).eval()
    port.load_state_dict(reference.state_dict())
    return reference, port, architecture.inputs(reference)


def bisect(reference, port, inputs):
    calls = {"ref_call": main_output, "cand_call": main_output}
    return Parity().bisect(reference, port, inputs=inputs, **calls)


def hidden(reference):
    """The same model as another library would hold it, with no config to read."""
    holder = torch.nn.Module()
    holder.inner = reference
    holder.forward = lambda **inputs: reference(**inputs)
    return holder


CASES = {
    "rope_theta": ("llama", lambda c: c.rope_parameters.update(rope_theta=500.0), 1e4),
    "hidden_act": ("llama", lambda c: setattr(c, "hidden_act", "gelu"), "silu"),
    "rms_norm_eps": ("llama", lambda c: setattr(c, "rms_norm_eps", 1e-3), 1e-6),
    "sliding_window": ("mistral", lambda c: setattr(c, "sliding_window", 3), None),
    "num_attention_heads": ("bert", lambda c: setattr(c, "num_attention_heads", 2), 4),
    "scale_embedding": ("marian", lambda c: setattr(c, "scale_embedding", True), False),
}


@pytest.mark.parametrize("shown", [True, False], ids=["two configs", "one config"])
@pytest.mark.parametrize("field", CASES)
def test_the_field_and_its_value_are_named(field, shown):
    name, change, value = CASES[field]
    reference, port, inputs = with_a_setting(name, change)
    value = getattr(reference.config, field) if field == "sliding_window" else value
    check = bisect(reference if shown else hidden(reference), port, inputs)
    path = "rope_parameters." * (field == "rope_theta") + field
    assert {finding.setting for finding in check.findings} == {(path, value)}, check
    report = " ".join(str(check).split())
    assert report.count(f"set {field}={value!r} in the candidate's config") == 1
    assert report.startswith("parity: 1 fault, in")


def test_a_field_inside_another_is_given_with_its_place():
    report = " ".join(str(bisect(*with_a_setting(*CASES["rope_theta"][:2]))).split())
    assert "set rope_theta=10000.0 in the candidate's config.rope_parameters" in report


def test_the_candidate_is_left_as_it_was():
    reference, port, inputs = with_a_setting(*CASES["rope_theta"][:2])
    before, weights = port.config.to_dict(), [*port.parameters()]
    check = bisect(reference, port, inputs)
    assert port.config.to_dict() == before
    assert all(a is b for a, b in zip(weights, port.parameters(), strict=True))
    assert check_from(json.loads(json.dumps(to_data(check)))).findings == check.findings


def test_no_setting_gets_the_credit_for_what_building_again_undoes():
    reference, port, inputs = with_a_setting("llama", lambda config: None)
    port.model.layers[1].self_attn.scaling *= 2
    port.config.attention_dropout = 0.5  # another value than the reference's, and idle
    check = bisect(reference, port, inputs)
    assert [(f.cause, f.setting) for f in check.findings] == [("scale", None)], check


def test_a_setting_that_repairs_only_a_part_is_not_named():
    reference, port, inputs = with_a_setting(*CASES["rope_theta"][:2])
    port.model.layers[1].mlp.up_proj.weight.data *= 1.05
    check = bisect(reference, port, inputs)
    assert [finding.setting for finding in check.findings] == [None, None], check


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "field", "wrong", "right"),
    [
        ("translation", "scale_embedding", False, True),
        ("roberta", "num_attention_heads", 8, 4),
        ("wav2vec2", "do_stable_layer_norm", False, True),
    ],
)
def test_against_fairseq(kind, field, wrong, right):
    pair = ported(kind)
    sound = pair.build(pair.module)
    config = copy.deepcopy(sound.config)
    setattr(config, field, wrong)
    port = getattr(transformers, type(sound).__name__)(config).eval()
    port.load_state_dict(sound.state_dict())
    calls = {"ref_call": pair.ref_call, "cand_call": pair.cand_call}
    check = Parity().bisect(pair.reference, port, inputs=pair.inputs, mask=pair.mask, **calls)
    assert {finding.setting for finding in check.findings} == {(field, right)}, check
    lines = check.findings[0].lines
    assert any(line.side == "reference" and "fairseq" in line.file for line in lines), check


class FloorConfig(transformers.PretrainedConfig):
    def __init__(self, floor=0.0, **options):
        self.floor = floor
        super().__init__(**options)


class Floored(transformers.PreTrainedModel):
    config_class = FloorConfig

    def __init__(self, config):
        super().__init__(config)
        torch.manual_seed(0)
        self.first, self.last = torch.nn.Linear(12, 12), torch.nn.Linear(12, 4)
        self.floor = config.floor

    def forward(self, x):
        return self.last(self.first(x).sin().clamp(self.floor, 0.9).exp())


def test_a_float_that_must_be_zero():
    reference, port = (Floored(FloorConfig(floor)).eval() for floor in (0.0, 0.25))
    check = Parity().bisect(reference, port, inputs=torch.randn(3, 7, 12))
    assert [finding.setting for finding in check.findings] == [("floor", 0.0)], check
