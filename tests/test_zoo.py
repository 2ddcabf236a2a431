"""A seeded slice of the zoo: transformers' own architectures, of every kind."""

import random

import pytest

from benchmarks.zoo.architectures import listed
from benchmarks.zoo.scoring import score_all
from benchmarks.zoo.variants import VARIANTS

pytestmark = pytest.mark.slow

KINDS = {"decoder": 1, "encoder": 1, "seq2seq": 1, "vision": 1, "audio": 1, "state-space": 1}
KINDS |= {"experts": 2}
CORRECT = [name for name, each in VARIANTS.items() if not each.fault and name != "bf16"]
FAULTY = [name for name, each in VARIANTS.items() if each.fault and name != "bf16+late"]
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
