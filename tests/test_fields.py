"""The benchmark of changed fields: its changes, its oracle, and a slice of its scores."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.fields import scoring, tables
from benchmarks.fields.catalogue import MODELS
from benchmarks.fields.changes import DELETED
from benchmarks.fields.oracle.effects import Effect
from benchmarks.fields.scoring import Score

pytestmark = pytest.mark.slow

OF_EACH_MODEL = 3


@pytest.fixture(scope="module")
def scores():
    changes = []
    for seed, model in enumerate(MODELS, start=1):
        changes += scoring.sampled(scoring.changes(model.name), OF_EACH_MODEL, seed)
    answers = [scoring.establish(change) for change in changes]
    verdicts = [scoring.check(change) for change in changes]
    return list(map(Score, changes, answers, verdicts))


def listed(misses):
    return "\n".join(tables.miss_lines(score) for score in misses)


def test_the_slice_has_changes_of_every_effect(scores):
    assert {score.answer.effect for score in scores} == set(Effect)


def test_no_change_that_matters_exits_0(scores):
    passed = scoring.wrong_passes(scores)
    assert not passed, listed(passed)


def test_changes_that_matter_are_different_and_named(scores):
    assert scoring.enough_are_told(scores), listed(scoring.untold(scores))


def test_an_unsure_or_a_silent_report_misses_the_mark(scores):
    told = next(score for score in scoring.mattering(scores) if score.is_told)
    unsure = replace(told, verdict=replace(told.verdict, code=scoring.UNSURE))
    silent = replace(told, verdict=replace(told.verdict, report="DIFFERENT"))
    assert scoring.meets_its_marks([told] * 19 + [unsure])
    assert not scoring.meets_its_marks([told] * 18 + [unsure, silent])
    assert "20 changes that matter, 19 (95.0%)" in tables.told_line([told] * 19 + [silent])


def test_harmless_changes_exit_0(scores):
    assert scoring.enough_harmless_pass(scores), listed(scoring.false_alarms(scores))


@pytest.mark.parametrize(
    ("model", "file", "field", "use"),
    [
        ("stable-diffusion", "scheduler/scheduler_config.json", "clip_sample", "loaded alone"),
        ("stable-diffusion", "text_encoder/config.json", "eos_token_id", "'text_encoder'"),
        ("stable-diffusion", "vae/config.json", "use_quant_conv", "vae.encode"),
        ("whisper", "config.json", "median_filter_width", "the settings differ"),
    ],
)
def test_a_field_that_no_forward_pass_reads_is_told(model, file, field, use):
    change = next(c for c in scoring.changes(model) if (c.file, c.field) == (file, field))
    score = Score(change, scoring.establish(change), scoring.check(change))
    assert score.is_told and use in score.verdict.report, score.verdict.report


@pytest.mark.parametrize(
    ("model", "file", "field", "effect"),
    [
        ("mistral", "config.json", "sliding_window", Effect.MATTERS),
        ("mistral", "config.json", "attention_dropout", Effect.HARMLESS),
        ("mistral", "config.json", "hidden_size", Effect.BREAKS),
        ("mistral", "generation_config.json", "top_k", Effect.MATTERS),
        ("mistral", "generation_config.json", "use_cache", Effect.HARMLESS),
        ("t5", "generation_config.json", "pad_token_id", Effect.MATTERS),
        ("bert", "config.json", "id2label.0", Effect.MATTERS),
        ("whisper", "config.json", "median_filter_width", Effect.MATTERS),
        ("autoencoder", "config.json", "scaling_factor", Effect.MATTERS),
    ],
)
def test_the_oracle_knows_the_effect_of_another_value(model, file, field, effect):
    of_the_field = [c for c in scoring.changes(model) if (c.file, c.field) == (file, field)]
    (change,) = [change for change in of_the_field if change.new != DELETED]
    assert scoring.workspace(model).fresh_answer(change).effect is effect


def test_every_field_of_a_config_is_both_changed_and_deleted():
    config = json.loads((scoring.workspace("gpt2").folder / "config.json").read_text())
    changes = [change for change in scoring.changes("gpt2") if change.file == "config.json"]
    assert [change.field for change in changes if change.new == DELETED] == list(config)
    assert [change.field for change in changes if change.new != DELETED] == list(config)


def test_the_oracle_imports_nothing_of_the_product():
    code = "import sys, benchmarks.fields.scoring; sys.exit('pytest_parity' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)
