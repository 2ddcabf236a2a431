"""`parity.tokenizers`, on real ones."""

import sys

import pytest
from transformers import AutoTokenizer

from pytest_parity import Parity, UsageError, load

BERT, GPT2 = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


def get(name, **changes):
    return AutoTokenizer.from_pretrained(name, **changes)


def parts(check):
    return [finding.candidate for finding in check.findings]


@pytest.mark.slow
def test_the_same_tokenizer_in_other_forms_agrees():
    reference = get(BERT)
    for candidate in (BERT, reference.backend_tokenizer, lambda text: reference(text)):
        assert (check := Parity().tokenizers(reference, candidate)), check


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "part", "shown"),
    [
        (BERT, {"strip_accents": False}, "ids", "[UNK]"),
        (BERT, {"tokenize_chinese_chars": False}, "ids", "reference  [101,"),
        (GPT2, {"add_prefix_space": True}, "ids", "\u0120"),
        (GPT2, {"padding_side": "left"}, "padding side", "candidate  'left'"),
        (GPT2, {"pad_token": "<|endoftext|>"}, "special tokens", "'pad' is None against 50256"),
        (GPT2, {"chat_template": TEMPLATE}, "chat template", "reference  none"),
    ],
)
def test_a_changed_setting_is_found(name, changes, part, shown):
    check = Parity().tokenizers(get(name), get(name, **changes))
    assert parts(check) == [part] and shown in str(check)


@pytest.mark.slow
def test_a_template_that_trims_is_shown_where_it_parts():
    trimming = TEMPLATE.replace("m.content", "m.content | trim")
    check = Parity().tokenizers(*(get(GPT2, chat_template=each) for each in (TEMPLATE, trimming)))
    assert check.findings[0].details == (
        "reference  '<user> Hello \\n'",
        "candidate  '<user>Hello'",
    )


@pytest.mark.slow
def test_one_in_another_interpreter_keeps_its_outputs_attributes():
    options = {"pretrained_model_name_or_path": GPT2}
    remote = load("py:transformers:AutoTokenizer.from_pretrained", python=sys.executable, **options)
    batch = remote("hello there")
    assert batch.input_ids == get(GPT2)("hello there").input_ids and batch.word_ids() == [0, 1]
    assert Parity().tokenizers(remote, get(GPT2))
    parity = Parity()
    parity.inputs(batch)
    assert parity.stage(
        "spread", lambda input_ids, **_: input_ids, lambda input_ids, **_: input_ids
    )


def test_the_shortest_text_is_shown():
    def squeezing(text):
        return text.replace("qq", "q").encode()

    assert Parity().tokenizers(str.encode, squeezing)
    check = Parity().tokenizers(str.encode, squeezing, texts=["a long aqqa in a line"])
    assert check.findings[0].message.endswith("the shortest found is 'qq'")


def test_a_text_that_only_the_candidate_refuses_is_a_difference():
    check = Parity().tokenizers(str.encode, lambda text: text.encode("ascii"))
    assert "raises UnicodeEncodeError" in check.findings[0].details[1]


@pytest.mark.parametrize(
    ("reference", "texts", "said"),
    [
        (3, None, "not a tokenizer"),
        (len, None, "on every text"),
        (str.encode, [1], "takes strings"),
    ],
)
def test_bad_arguments(reference, texts, said):
    with pytest.raises(UsageError, match=said):
        Parity().tokenizers(reference, str.encode, texts=texts)
