"""Each side generates by its own library: what only `generate` shows, and what must not alarm."""

import copy
import sys

import pytest
import torch

from fixtures import media
from fixtures.folders import bart, byte_tokenizer, decoder, edit, exported, saved, twins
from pytest_parity import Parity, load
from pytest_parity.verdict.policy import overall
from tests.verdict.test_recorded_check import Gate, outcome

ALIKE = "both generate alike: greedy, sampling, beams, repeating"


def ported(model, **methods):
    """A copy whose class has these methods. `parent` in each is the one that it replaces."""
    port, base = copy.deepcopy(model), type(model)

    def method(name, replacement):
        return lambda self, *args, **kwargs: replacement(
            getattr(base, name, lambda *_: None).__get__(self), *args, **kwargs
        )

    members = {name: method(name, replacement) for name, replacement in methods.items()}
    port.__class__ = type(base.__name__, (base,), members)
    return port


def as_it_is(parent, *args, **kwargs):
    return parent(*args, **kwargs)


def generating_with(**options):
    return {"generate": lambda parent, **kwargs: parent(**options | kwargs)}


def with_no_mask(parent, *args, **kwargs):
    inputs = parent(*args, **kwargs)
    return inputs | {"attention_mask": torch.ones_like(inputs["attention_mask"])}


NOT_REORDERED = {"_reorder_cache": lambda parent, cache, order: cache}
FAULTS = {
    "a cache that stays behind": (NOT_REORDERED, "beams", "cache"),
    "a lost mask": ({"prepare_inputs_for_generation": with_no_mask}, "greedy", "cache"),
    "a penalty": (generating_with(repetition_penalty=1.1), "greedy", "unknown"),
    "a banned token": (generating_with(suppress_tokens=[201]), "greedy", "unknown"),
    "sampling by default": (generating_with(do_sample=True), "greedy", "unknown"),
    "a temperature": (generating_with(temperature=0.9), "sampling", "unknown"),
    "another end": (generating_with(eos_token_id=200), "sampling", "unknown"),
    "other padding": (generating_with(pad_token_id=200), "sampling", "unknown"),
}


def checked(reference, port, **options):
    return Parity().check(reference, port, budget=0, **options)


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("generating"), decoder(), decoder(), budget=8e6)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_only_generate_shows(fault):
    methods, way, cause = FAULTS[fault]
    (failed,) = [c for c in checked(decoder(), ported(decoder(), **methods)) if c.differs]
    assert (failed.name, failed.findings[0].cause) == (f"generate ({way})", cause), failed
    assert not any("tie" in note for note in failed.notes)


@pytest.mark.parametrize("fault", ["a cache that stays behind", "another end"])
def test_a_replay_finds_it_too(gate, fault):
    methods, way, _ = FAULTS[fault]
    replayed = gate.replay(ported(decoder(), **methods))
    assert outcome(replayed) == ("different", [f"generate ({way})"], [])


def test_a_replay_passes_other_code(gate):
    replayed = gate.replay(ported(decoder(), generate=as_it_is))
    assert outcome(replayed) == ("same", [], []) and ALIKE in replayed[0].notes


def test_another_start_of_a_decoder():
    port = ported(bart(), **generating_with(forced_bos_token_id=7))
    assert outcome(checked(bart(), port))[:2] == ("different", ["generate (greedy)"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_ties_in_16_bits_part_nothing_and_hide_no_fault(dtype):
    """Half of the head's rows repeat the others to within a rounding, so every choice is a tie."""
    reference = decoder(tie_word_embeddings=False)
    head = reference.lm_head.weight.data
    head[1::2] = head[::2] * (1 + 1e-4)
    reference.generation_config.update(do_sample=True, top_p=0.8, repetition_penalty=1.3)
    half = copy.deepcopy(reference).to(dtype)
    checks = checked(reference, ported(half, generate=as_it_is))
    assert all(checks) and ALIKE in checks[0].notes, checks[0]
    faulty = checked(reference, ported(half, **NOT_REORDERED))
    assert outcome(faulty)[:2] == ("different", ["generate (beams)"])


def test_a_picture_that_generate_loses(tmp_path):
    def with_a_dark_picture(parent, **kwargs):
        if "pixel_values" in kwargs:
            kwargs["pixel_values"] = torch.zeros_like(kwargs["pixel_values"])
        return parent(**kwargs)

    reference = load(f"hf:{saved(tmp_path, *media.llava_with_processor())}")
    search, *_ = checked(reference, ported(reference, generate=as_it_is))
    assert f"{ALIKE}, greedy with picture" in search.notes
    faulty = checked(reference, ported(reference, generate=with_a_dark_picture))
    assert outcome(faulty)[:2] == ("different", ["generate (greedy with picture)"])


def test_spare_rows_of_a_vocabulary_change_no_choice(cli, check):
    wider = decoder()
    wider.resize_token_embeddings(320, mean_resizing=False)
    result = check(saved("a", decoder(), byte_tokenizer()), saved("b", wider, byte_tokenizer()))
    assert result.code == 0 and ALIKE in result.said, result.said


def test_equal_code_needs_no_run():
    checks = checked(decoder(), decoder())
    assert all(checks) and ALIKE not in checks[0].notes


def test_a_setting_that_was_accepted_is_not_found_again(cli, check):
    a, b = twins(decoder())
    edit(b / "generation_config.json", repetition_penalty=1.5, eos_token_id=9, pad_token_id=2)
    other_code = "--candidate-option=attn_implementation=eager"
    result = check(a, b, other_code)
    assert result.out.startswith("DIFFERENT: the settings differ in"), result.said
    assert "repetition_penalty is 1.0 in the reference, and 1.5" in result.said
    accepted = check(a, b, other_code, *(f"--accept={name}" for name in result.accepts))
    assert accepted.code == 0 and ALIKE in accepted.said, accepted.said


def test_a_port_that_refuses_beams_is_a_gap():
    def refusing(parent, cache, order):
        raise NotImplementedError("no beams")

    port = ported(decoder(), _reorder_cache=refusing)
    assert outcome(checked(decoder(), port)) == ("unsure", [], ["generating:beams"])
    assert all(checked(decoder(), port, accept="generating:beams"))
    assert all(checked(port, decoder()))


def test_the_beams_of_a_port_whose_reference_has_none(tmp_path):
    model, inputs = decoder(use_cache=False), ["input_ids", "attention_mask"]
    file = exported(tmp_path / "a.onnx", model, lambda out: out.logits, inputs, ["logits"])
    graph = load(f"onnx:{file}")
    assert overall(check.verdict for check in checked(graph, decoder())) == "same"
    faulty = checked(graph, ported(decoder(), **NOT_REORDERED))
    assert outcome(faulty)[:2] == ("different", ["generate (beams)"])


def test_it_leaves_no_trace():
    reference, port = decoder(), ported(decoder(), generate=as_it_is)
    config, multinomial, state = port.generation_config, torch.multinomial, torch.get_rng_state()
    assert ALIKE in checked(reference, port)[0].notes
    assert port.generation_config is config and torch.multinomial is multinomial
    assert not port._forward_hooks and torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_a_reference_in_another_interpreter(tmp_path):
    reference = load(f"hf:{saved(tmp_path, decoder())}", python=sys.executable)
    faulty = checked(reference, ported(load(f"hf:{tmp_path}"), **NOT_REORDERED))
    assert outcome(faulty)[:2] == ("different", ["generate (beams)"])


@pytest.mark.parametrize("field", ["decoder_start_token_id", "pad_token_id"])
def test_a_token_that_only_the_scoring_of_labels_reads(cli, check, field):
    a, b = twins(bart())
    edit(b / "config.json", **{field: 5})
    result = check(a, b)
    assert result.code == 1 and "scoring labels" in result.out and field in result.out, result.said


@pytest.mark.parametrize("head", [decoder, bart])
def test_one_checkpoint_that_is_loaded_with_no_head(cli, check, head):
    model = head()
    a, b = twins(model)
    edit(b / "config.json", architectures=[type(model.base_model).__name__])
    result = check(a, b)
    assert result.code == 1 and "the settings differ in architectures" in result.said, result.said
    assert check(a, b, "--accept=setting:architectures").code != 0


def test_a_model_type_is_named_where_the_runs_differ(cli, check):
    a, b = twins(decoder("mistral", sliding_window=4))
    edit(b / "config.json", model_type="llama")
    result = check(a, b)
    assert result.code == 1 and "model_type ('mistral' against 'llama')" in result.said
