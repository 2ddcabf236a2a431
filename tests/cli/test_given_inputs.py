"""`--inputs` takes files as ordinary programs save them."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from torch import nn

from pytest_parity import Parity, UsageError
from pytest_parity.backends.conventions import Slot
from pytest_parity.cli import main
from pytest_parity.inputs.files import read_inputs
from pytest_parity.inputs.given import in_right_kinds

IDS = [[5.0, 6.0, 7.0]]


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 256}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(letters)}, []))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=raw).save_pretrained(folder)
    return folder


@pytest.fixture
def check(decoder, capsys):
    """The exit code, and all that was printed."""

    def run(inputs):
        code = main(["check", str(decoder), str(decoder), "--budget=0", f"--inputs={inputs}"])
        return code, "".join(capsys.readouterr())

    return run


def saved(path, content):
    if path.suffix == ".json":
        path.write_text(json.dumps(content))
    elif path.suffix == ".npy":
        np.save(path, content)
    else:
        np.savez(path, **content)
    return path


def test_texts_in_utf16_as_powershell_writes_them(check, tmp_path):
    (path := tmp_path / "texts.txt").write_text(
        "Hello there\nA caf\u00e9\n", "utf-16", None, "\r\n"
    )
    assert read_inputs(path) == ["Hello there", "A caf\u00e9"]
    code, said = check(path)
    assert code == 0, said


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("named.json", {"input_ids": IDS}),
        ("unnamed.json", IDS),
        ("array.npy", IDS),
        ("all.npz", {"input_ids": IDS, "attention_mask": np.ones((1, 3)), "position_ids": IDS}),
    ],
)
def test_ids_may_be_written_as_floats(check, tmp_path, name, content):
    code, said = check(saved(tmp_path / name, content))
    assert code == 0, said


@pytest.mark.parametrize("value", [5.5, float("nan"), 2.0**24 + 1])
def test_an_id_that_is_no_sure_integer_is_refused(check, tmp_path, value):
    code, said = check(saved(tmp_path / "ids.json", {"input_ids": [[4, value]]}))
    assert code == 2 and "but the models take ids there; write them as integers" in said


@pytest.mark.parametrize("one", [1, 1.0])
@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(3, 4), (2, 3)), (nn.Conv2d(2, 3, 1), (1, 2, 4, 4))]
)
def test_features_are_floats_however_they_are_written(tmp_path, layer, shape, one):
    path = saved(tmp_path / "features.json", {"x": np.full(shape, one).tolist()})
    assert all(Parity().check(layer, layer, inputs=path, budget=0))


TOKENS = Slot("input_ids", "tokens", (None, None), "int64")
MASK = Slot("attention_mask", "mask", (None, None), "int64", required=False)


@pytest.mark.parametrize(
    ("value", "slots", "dtype"),
    [
        (np.ones((1, 3)), [TOKENS, TOKENS._replace(dtype="float32")], "int64"),
        (np.ones((1, 3)), [Slot("x", "other", (), "int64")], "float64"),  # nothing is known of it
        (np.ones((1, 3), "int64"), [Slot("x", "other")], "int64"),
        (np.ones((1, 3), "int64"), [Slot("x", "features", (None, 8))], "int64"),  # a wrong guess
        (np.full((1, 3), 0.5), [MASK], "float64"),
        (np.zeros((1, 1, 3, 3)), [MASK], "float64"),
        (np.array([0.5]), [Slot("timestep", "other", (None,), "int64")], "float64"),
        (np.array([7.0]), [Slot("timestep", "other", (None,), "int64")], "int64"),
    ],
)
def test_a_kind_changes_only_where_the_slots_show_it_wrong(value, slots, dtype):
    name = slots[0].name
    converted = in_right_kinds({name: value}, [[slot] for slot in slots])[name]
    np.testing.assert_array_equal(converted, value.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "caf\u00e9 au lait".encode("cp1252"), "not UTF-8 or UTF-16 text at byte 3"),
        ("a.json", b'{"x": [[1, 2], [3]]}', "the rows of 'x' differ in length"),
        ("a.json", b'{"x": [1, "2"]}', "'x' is not a list of numbers"),
        ("a.json", b'{"x": [1e300]}', "too large for float32"),
        ("a.json", b"[" + b"9" * 30 + b"]", "too large for 64 bits"),
        ("a.json", b"[" * 10**5, "nested too deeply"),
        ("a.json", b'{"x": [1,', "damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"cannot read the inputs in .*{name}.*{cause}"):
        read_inputs(tmp_path / name)


def test_an_input_that_cannot_be_read_is_not_left_out(tmp_path):
    path = saved(tmp_path / "a.npz", {"input_ids": IDS, "mask": np.array([None])})
    with pytest.raises(UsageError, match="mask: its elements are pickled objects"):
        read_inputs(path)
