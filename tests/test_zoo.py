"""A seeded slice of the zoo: transformers' own architectures, of every kind."""

import random

import pytest

from benchmarks.zoo.architectures import listed
from benchmarks.zoo.checking import Checked, check_all, is_good_enough
from benchmarks.zoo.scoring import score_all
from benchmarks.zoo.towers import LEFT_OUT, TOWER_HEADS, listed_towers, whole_zoo
from benchmarks.zoo.variants import IN_A_TOWER, VARIANTS

pytestmark = pytest.mark.slow

KINDS = {"decoder": 1, "encoder": 1, "seq2seq": 1, "vision": 1, "audio": 1, "state-space": 1}
KINDS |= {"experts": 2}
CORRECT = [name for name, each in VARIANTS.items() if not each.fault and name != "bf16"]
FAULTY = [name for name, each in VARIANTS.items() if each.fault and name != "bf16+late"]
FAULTY = [name for name in FAULTY if VARIANTS[name].fault not in IN_A_TOWER]
SLICE = [
    architecture
    for kind, count in KINDS.items()
    for architecture in random.Random(kind).sample([a for a in listed() if a.kind == kind], count)
]


def test_the_zoo_is_large_and_has_every_kind():
    assert len(listed()) >= 150 and {each.kind for each in listed()} == set(KINDS)


@pytest.mark.parametrize("architecture", SLICE, ids=lambda each: each.name)
def test_every_verdict_is_right(architecture):
    draw = random.Random(architecture.name)
    variants = ["bf16", "bf16+late", *draw.sample(CORRECT, 2), draw.choice(FAULTY)]
    scores = [each for each in score_all(architecture, variants) if each.verdict != "unfit"]
    assert len(scores) >= 3  # it may take no padding, and have no cache
    for each in scores:
        assert each.verdict == "right", f"{each.id}: {each.verdict}\n{each.report}"
        if each.judged is not None and each.judged < 0.95:  # a tower that got no input
            assert each.report.splitlines()[0].endswith("never ran"), each.report
            assert "counterpart" not in each.report and "opaque" not in each.report


@pytest.mark.parametrize("name", ["longcat_flash", "mistral_large4_text"])
def test_padding_that_no_gradient_shows_is_no_fault(name):
    """A router's two weights are too short a row, and an indexer gives only indices."""
    (architecture,) = (each for each in listed() if each.name == name)
    (score,) = score_all(architecture, ["padded"])
    assert score.verdict == "right", score.report


def test_each_multimodal_model_type_is_listed_or_has_a_reason():
    with_towers = {model.name for model in listed_towers()}
    multimodal = {name for table in TOWER_HEADS[:2] for name in table}
    assert multimodal - with_towers <= set(LEFT_OUT) and with_towers.isdisjoint(LEFT_OUT)


@pytest.mark.parametrize(
    ("name", "medium", "tower", "projector"),
    [
        ("llava", "vision", "model.vision_tower.", "model.multi_modal_projector."),
        ("qwen2_audio", "audio", "model.audio_tower.", "model.multi_modal_projector."),
        ("clip", "vision", "vision_model.", "visual_projection."),
    ],
)
def test_a_fault_in_a_tower_or_a_projector_is_placed(name, medium, tower, projector):
    variants = ["kernel", f"float32+{medium}-tower", f"bf16+{medium}-projector"]
    correct, *faulty = score_all(whole_zoo()[name], variants)
    assert correct.verdict == "right" and correct.judged >= 0.95, correct.report
    for score, part in zip(faulty, (tower, projector), strict=True):
        assert score.report.startswith(part) and score.placed, score.report


def test_check_needs_no_inputs_to_tell_a_faulty_tower_from_another_kernel():
    results = check_all(whole_zoo()["qwen2_vl"], ["kernel", "float32+vision-tower"], budget=0)
    assert [result.verdict for result in results] == ["same", "different"], results


def test_check_is_held_to_95_percent_and_to_no_false_pass():
    same, unsure = Checked("a", "kernel", "same"), Checked("a", "kernel", "unsure")
    assert is_good_enough([same] * 19 + [unsure, Checked("a", "bf16", "unfit")])
    assert not is_good_enough([same] * 18 + [unsure])
    assert not is_good_enough([same, Checked("a", "bf16+late", "same")])


@pytest.mark.parametrize("name", ["canine", "parakeet_ctc"])
def test_check_makes_an_input_from_a_config_with_unusual_fields(name):
    (result,) = check_all(whole_zoo()[name], ["kernel"], budget=0)
    assert result.verdict == "same", result.report
