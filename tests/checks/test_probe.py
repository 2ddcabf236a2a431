"""`probe` finds the input that shows a fault, and a pass says what its input did not reach."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from benchmarks.hidden.case import verify
from benchmarks.hidden.cases import CASES
from pytest_parity import Parity, UsageError
from pytest_parity.report.json_report import check_from, to_data

IDS = torch.arange(3, 11)[None]
BATCH = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
SIZES = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def mistral(window=16, **changes):
    torch.manual_seed(0)
    config = transformers.MistralConfig(sliding_window=window, **SIZES, **HEADS, **changes)
    return transformers.MistralForCausalLM(config).eval()


def logits(model, *args, **kwargs):
    return model(*args, **kwargs).logits


def run(check, reference, candidate, inputs=IDS, **options):
    options = {"ref_call": logits, "cand_call": logits} | options
    return getattr(Parity(), check)(reference, candidate, inputs=inputs, **options)


class Limited(nn.Module):
    def __init__(self, longest, error=ValueError):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.longest, self.error = nn.Embedding(50, 8), longest, error

    def forward(self, ids):
        if ids.shape[1] > self.longest:
            raise self.error("too long")
        return self.table(ids).cumsum(1)


@contextmanager
def counting(*models):
    runs = []
    hooks = [model.register_forward_pre_hook(lambda *_: runs.append(1)) for model in models]
    yield runs
    for hook in hooks:
        hook.remove()


def test_a_window_is_found_shrunk_and_bisected():
    reference, candidate = mistral(), mistral(None)
    check = run("probe", reference, candidate)
    assert str(check).splitlines()[0].endswith("agrees up to 16 tokens, differs from 17")
    assert check.inputs.shape == (1, 17) and check.findings[0].setting == ("sliding_window", 16)
    assert not run("bisect", reference, candidate, check.inputs)
    assert run("bisect", reference, candidate, check.inputs[:, :16])
    assert check_from(to_data(check)).tried == check.tried


def test_a_given_input_that_differs_is_shrunk_too():
    check = run("probe", mistral(), mistral(None), torch.arange(3, 43).repeat(2, 1))
    assert check.inputs.shape == (1, 17)


def test_an_input_that_is_none_is_printed_as_it_is():
    inputs = {"input_ids": torch.arange(3, 43)[None], "position_ids": None}
    check = run("probe", mistral(), mistral(None), inputs)
    assert not check and "'position_ids': None" in check.keep


def test_the_printed_input_fails_as_a_test():
    def unmasked(model, input_ids, attention_mask):
        return model(input_ids).logits

    check = run("probe", mistral(), mistral(), BATCH, cand_call=unmasked)
    assert "padded on the left" in check.trigger
    kept = eval(f"dict({check.keep.partition('give bisect ')[2]})", {"np": np})
    assert not run("bisect", mistral(), mistral(), **kept, cand_call=unmasked)
    assert run("bisect", mistral(), mistral(), **kept)


def test_the_tokens_whose_embeddings_differ_are_tried():
    candidate = mistral()
    candidate.model.embed_tokens.weight.data[150] *= 1.001
    check = run("probe", mistral(), candidate, budget=20)
    assert 150 in check.inputs and check.findings[0].candidate == "model.embed_tokens"


def test_a_correct_port_passes_the_same_way_each_time_and_leaves_no_trace():
    reference, candidate = mistral(), mistral(attn_implementation="eager")
    state = torch.get_rng_state()
    first, second = (run("probe", reference, candidate, BATCH) for _ in range(2))
    assert first and not first.caveats and first.inputs is None, first
    assert first.rows == second.rows and torch.equal(state, torch.get_rng_state())
    assert "padded on the left" in str(first) and "1025 tokens" in str(first)


@pytest.mark.parametrize("budget", [4, 9, 25])
def test_the_budget_is_kept_and_a_pass_says_what_it_left(budget):
    models = mistral(), mistral(attn_implementation="eager")
    with counting(*models) as runs:
        check = run("probe", *models, budget=budget)
    assert check and len(runs) <= budget
    assert "untried; raise it" in str(check).splitlines()[0]


def test_what_the_reference_refuses_is_skipped_and_what_the_candidate_does_is_a_fault():
    assert (check := Parity().probe(Limited(20), Limited(40), inputs=IDS))
    assert "refused" in {each.outcome for each in check.tried}
    check = Parity().probe(Limited(40), Limited(20), inputs=IDS)
    assert check.trigger == "agrees up to 20 tokens, differs from 21"
    assert check.findings[0].cause == "error"


def test_running_out_of_memory_is_no_fault():
    check = Parity().probe(Limited(10**6), Limited(40, MemoryError), inputs=IDS)
    assert check and "memory ran out at 67 tokens" in check.caveats[0]
    with pytest.raises(UsageError, match="the candidate ran out of memory on the given input"):
        Parity().probe(Limited(40), Limited(4, MemoryError), inputs=IDS)


@pytest.mark.parametrize(
    ("options", "said"),
    [({"inputs": ("text",)}, "no input is a tensor"), ({"budget": -1}, "no count of model runs")],
)
def test_bad_arguments(options, said):
    with pytest.raises(UsageError, match=said):
        Parity().probe(Limited(9), Limited(9), **{"inputs": IDS} | options)


@pytest.mark.parametrize(
    "name",
    [
        "bert_segments_ignored",
        "clip_pools_highest_id",
        "gpt2_end_of_text_masked",
        "instance_norm_over_batch",
        "log_spectrum_floor_missing",
        "log_spectrum_peak_over_batch",
        "lstm_backward_reads_pads",
        "mbart_shift_wraps_last_column",
        "resnet_pool_rounds_up",
        "unet_timestep_truncated",
        "wav2vec2_frame_count_rounded_up",
    ],
)
def test_a_hidden_fault(name):
    verify(case := CASES[name]())
    options = {"ref_call": case.ref_call, "cand_call": case.cand_call, "budget": 70}
    assert not run("probe", case.reference, case.candidate, case.inputs, **options)
    assert (check := run("probe", case.reference, case.correct, case.inputs, **options)), check


class TestAPassSays:
    def test_what_its_input_lacks(self):
        said = " ".join(run("bisect", mistral(), mistral()).notes)
        for gap in ("no padding", "one row", "sliding_window=16", "left at the default"):
            assert gap in said

    def test_nothing_of_what_it_has(self):
        ids = torch.arange(3, 43).view(2, 20)
        mask = (torch.arange(20) < torch.tensor([[20], [9]])).long()
        check = run("bisect", mistral(), mistral(), {"input_ids": ids, "attention_mask": mask})
        assert check and not check.caveats and "this input has" not in str(check)

    def test_that_the_configs_differ(self):
        check = run("bisect", mistral(), mistral(None))
        assert check and "sliding_window (16 against None)" in str(check).splitlines()[0]

    def test_that_weights_differ_out_of_reach(self):
        candidate = mistral()
        candidate.model.embed_tokens.weight.data[190:] = 0
        check = run("bisect", mistral(), candidate)
        assert check and "weights of model.embed_tokens differ" in str(check).splitlines()[0]

    def test_how_many_experts_were_never_chosen(self):
        torch.manual_seed(0)
        config = transformers.MixtralConfig(num_local_experts=8, **SIZES, **HEADS)
        reference = transformers.MixtralForCausalLM(config).eval()
        check = run("bisect", reference, copy.deepcopy(reference), IDS[:, :1])
        assert "6 of 8 experts never chosen" in " ".join(check.notes)


def test_an_output_pooled_from_the_left_padding_is_not_held_against_a_port():
    def first(model, **inputs):
        return model(**inputs).logits[:, 0]

    candidate = mistral(attn_implementation="eager")
    check = run("probe", mistral(), candidate, BATCH, ref_call=first, cand_call=first, budget=40)
    assert check and "changes with padding" in " ".join(each.why for each in check.tried)
