"""A tokenizer's setting that differs is shown on a text or a chat, and its field is named."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers as tf

from fixtures.folders import bert, byte_tokenizer, decoder, edit, saved, twins
from pytest_parity import Parity, load
from pytest_parity.backends.templates import are_one_program
from tests.verdict.test_recorded_check import Gate, outcome

MERGES = [("a", "b"), ("b", "c"), ("1", "+"), ("Ã", "©")]
TEMPLATE = """\
{%- if tools %}{{ tools | tojson }}TOOLS{% endif %}
{%- for message in messages %}
    {%- if message.role == 'developer' %}DEVELOPER{% elif message.role == 'tool' %}RESULT{% endif %}
    {%- if message.reasoning_content %}THOUGHT{% endif %}
    {%- for call in message.tool_calls %}{{ call.function.name }}CALL{% endfor %}
    {%- if message.content is string %}{% generation %}{{ message.content }}{% endgeneration %}
    {%- else %}{% for part in message.content if part['type'] == 'image' %}PICTURE{% endfor %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and enable_thinking is false %}BLUNT{% endif %}
{%- if effort == 'high' %}EFFORT{% endif %}"""


def merging(merges=MERGES, **options):
    pieces = ["<s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, **options))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    core.decoder = tokenizers.decoders.ByteLevel()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A $B:1", special_tokens=[("<s>", 0)]
    )
    core.add_tokens(["<extra>"])
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


def parts(check):
    return [finding.candidate for finding in check.findings]


def edit_field(folder, *keys, value):
    content = holder = json.loads((folder / "tokenizer.json").read_text())
    for key in keys[:-1]:
        holder = holder[key]
    holder[keys[-1]] = value
    (folder / "tokenizer.json").write_text(json.dumps(content))


@pytest.mark.parametrize("options", [{}, {"ignore_merges": True}], ids=str)
@pytest.mark.parametrize(
    ("merges", "text"),
    [([MERGES[1], MERGES[0], *MERGES[2:]], "'abc'"), ([*MERGES[:2], MERGES[3]], "1+")],
    ids=["exchanged", "lost"],
)
def test_a_text_is_made_for_a_merge(merges, text, options):
    check = Parity().tokenizers(merging(**options), merging(merges, **options))
    assert parts(check) == ["ids"] and text in check.findings[0].message


def test_merges_that_never_compete_may_change_places():
    assert Parity().tokenizers(merging(), merging([*MERGES[:2], MERGES[3], MERGES[2]]))


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    root, tokenizer = tmp_path_factory.mktemp("fields"), merging()
    tokenizer.chat_template = TEMPLATE
    folder = saved(root / "a", bert(), tokenizer)
    return folder, Gate(root, load(f"hf:{folder}"), load(f"hf:{folder}"), budget=4e6)


@pytest.mark.parametrize(
    ("keys", "value", "part"),
    [
        (("added_tokens", 1, "lstrip"), True, "added tokens"),
        (("added_tokens", 1, "single_word"), True, "added tokens"),
        (("post_processor", "pair", 2, "Sequence", "type_id"), 0, "segments"),
        (("post_processor", "special_tokens", "<s>", "tokens"), ["a"], "pieces"),
        (("pre_tokenizer", "use_regex"), True, "ids"),
        (("model", "merges"), [*MERGES[:2], MERGES[3]], "ids"),
    ],
    ids=lambda value: value[-1] if isinstance(value, tuple) else "",
)
def test_a_field_is_shown_and_named_live_and_on_a_replay(shipped, cli, check, keys, value, part):
    folder, gate = shipped
    port = Path(shutil.copytree(folder, "b"))
    edit_field(port, *keys, value=value)
    result = check(folder, port)
    assert result.code == 1 and f"tokenizers, {part}:" in result.said, result.said
    assert f"tokenizer.json differs in {'.'.join(map(str, keys))} (" in result.said
    assert outcome(gate.replay(load(f"hf:{port}")))[:2] == ("different", ["tokenizers"])


@pytest.mark.parametrize(
    ("branch", "chat"),
    [
        ("TOOLS", "tools"),
        ("CALL", "a call of a tool"),
        ("RESULT", "a call of a tool"),
        ("DEVELOPER", "the role 'developer'"),
        ("THOUGHT", "the field 'reasoning_content'"),
        ("PICTURE", "a part of type 'image'"),
        ("BLUNT", "enable_thinking=False, and a generation prompt"),
        ("EFFORT", "effort='high'"),
    ],
)
def test_a_chat_is_made_for_a_branch(branch, chat):
    sides = [byte_tokenizer(chat_template=t) for t in (TEMPLATE, TEMPLATE.replace(branch, "?"))]
    (finding,) = Parity().tokenizers(*sides).findings
    assert finding.message.endswith(f"for a chat with {chat}") and branch in finding.details[0]


@pytest.mark.parametrize(
    ("written", "chat"),
    [
        ("a if a is string else a | tojson(ensure_ascii=True)", "arguments of many kinds"),
        ("a if a is string else a | tojson(sort_keys=True)", "arguments of many kinds"),
        ("a | tojson", "a string of JSON"),
    ],
)
def test_the_arguments_of_a_call_are_written_alike(written, chat):
    template = (
        "{% for m in messages %}{% for call in m.tool_calls %}"
        "{% set a = call.function.arguments %}{{ WRITTEN }}{% endfor %}{% endfor %}"
    )
    ways = "a if a is string else a | tojson", written
    sides = [byte_tokenizer(chat_template=template.replace("WRITTEN", way)) for way in ways]
    (finding,) = Parity().tokenizers(*sides).findings
    assert finding.message.endswith(chat)


def test_a_template_in_other_words_is_the_same(shipped, check):
    folder, _ = shipped
    file = shutil.copytree(folder, Path("b")) / "chat_template.jinja"
    reworded = TEMPLATE.replace("message.role", 'message[ "role" ]').replace(" | ", "|")
    file.write_text(reworded)
    assert (result := check(folder, "b")).code == 0, result.said


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("{{ m.items }}", "{{ m['items'] }}"),
        ("{{ 1 }}", "{{ true }}"),
        ("{% if a %} b{% endif %}", "{% if a -%} b{% endif %}"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{% if", "{%  if"),
        ("a\n", "a"),
    ],
)
def test_templates_that_only_look_alike(first, second):
    assert not are_one_program(first, second)


def test_a_template_with_a_name_of_its_own():
    sides = [byte_tokenizer(chat_template={"default": "A", "tool_use": text}) for text in "BC"]
    assert parts(Parity().tokenizers(*sides)) == ["chat template"]


def test_a_branch_is_found_on_a_replay(shipped, tmp_path):
    folder, gate = shipped
    file = shutil.copytree(folder, tmp_path / "b") / "chat_template.jinja"
    file.write_text(file.read_text().replace("CALL", ""))
    assert outcome(gate.replay(load(f"hf:{file.parent}")))[:2] == ("different", ["tokenizers"])


def test_a_setting_is_named_as_its_file_has_it(cli, check):
    a, b = twins(bert(), tf.BertTokenizer({"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "hello": 3}))
    edit(b / "tokenizer_config.json", do_lower_case=False)
    result = check(a, b)
    assert result.code == 1 and "differs in do_lower_case (True against False)" in result.said


def test_an_edit_that_transformers_does_not_read_is_said_in_the_first_line(cli, check):
    a, b = twins(bert(), tf.BertTokenizer({"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "hello": 3}))
    edit_field(b, "normalizer", "lowercase", value=False)
    result = cli("check", a, b)
    first_line = " ".join(result.out.partition("  reference  ")[0].split())
    assert result.code == 0 and "tokenizer.json as it stands" in first_line, result.said


def test_a_further_special_token(cli, check):
    a = saved("a", decoder(), byte_tokenizer(extra_special_tokens={"image_token": "<image>"}))
    b = shutil.copytree(a, a.with_name("b"))
    edit(b / "tokenizer_config.json", drop=["image_token", "model_specific_special_tokens"])
    result = check(a, b)
    assert result.code == 1 and "only the reference has image_token" in result.said, result.said
