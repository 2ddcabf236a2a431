"""A bad config, a bad option or a full disk gets a quick refusal in words."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from fixtures.folders import autoencoder, byte_tokenizer, config_alone, decoder, edit, saved, twins

# The command, which is killed after a minute of computing, or at 8 GB.
CAPPED = (
    "import resource as r, sys; r.setrlimit(r.RLIMIT_CORE, (0, 0)); "
    "r.setrlimit(r.RLIMIT_CPU, (60, 60)); r.setrlimit(r.RLIMIT_AS, (2**33, 2**33)); "
    "from pytest_parity.cli import main; "
    "print([main(command.split()) for command in sys.argv[1:]])"
)


@pytest.mark.slow
def test_configs_of_vast_models_are_refused_under_a_cap(cli):
    saved("a", decoder("qwen2"))
    vast = {"num_hidden_layers": 10**9, "vocab_size": 10**10, "num_labels": 10**9}
    commands = ["check a a --candidate-option=num_hidden_layers=1000000000"]
    for name, value in vast.items():
        edit(saved(name, decoder("qwen2")) / "config.json", drop=["layer_types"], **{name: value})
        commands += [f"check a {name}", f"convert a {name}/config.json"]
    commands += ["check a mlx:num_hidden_layers", "diff a num_hidden_layers"]
    done = subprocess.run([sys.executable, "-c", CAPPED, *commands], capture_output=True, text=True)
    assert json.loads(done.stdout) == [2] * len(commands) and "Traceback" not in done.stderr
    assert done.stderr.count("the limit is") + done.stderr.count("check the sizes") == len(commands)


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "float33"},
        {"hidden_size": "wide"},
        {"num_attention_heads": 0},
        {"rope_parameters": 3},
        {"architectures": 5},
        {"auto_map": 1},
        {"id2label": [1]},
        {"model_type": ["llama"]},
        {"hidden_act": None},
    ],
    ids=str,
)
def test_a_malformed_field(cli, change):
    a, b = twins(decoder())
    edit(b / "config.json", **change)
    for command in (["check", a, b], ["convert", a, b / "config.json"]):
        result = cli(*command)
        assert result.code == 2 and 'File "' not in result.said and "config" in result.said


@pytest.mark.parametrize("file", ["config.json", "modules.json", "generation_config.json"])
@pytest.mark.parametrize("content", ["{", "7", "[" * 100_000], ids=["cut", "number", "deep"])
def test_a_file_that_is_no_config_never_passes(cli, check, file, content):
    model = decoder()
    model.generation_config.num_beams = 2
    a, b = twins(model)
    (b / file).write_text(content)
    result = check(a, b)
    assert result.code != 0 and 'File "' not in result.said


@pytest.mark.parametrize("flag", ["--json", "--html", "--write-test", "--save-inputs"])
def test_a_full_disk(cli, check, flag):
    result = check(*twins(decoder()), flag, "/dev/full")
    assert result.code == 2 and f"{flag}: cannot write /dev/full (No space" in result.said


@pytest.mark.slow
@pytest.mark.parametrize("option", ["dtpye=bfloat16", "device=nowhere", "dtype=float33"])
@pytest.mark.parametrize("build", [decoder, autoencoder])
def test_an_unknown_option(cli, check, build, option):
    saved("a", build())
    for result in (
        check("a", "a", f"--candidate-option={option}"),
        cli("convert", "a", config_alone("a"), f"--target-option={option}"),
    ):
        assert result.code == 2 and 'File "' not in result.said


def test_a_shard_outside_the_folder_is_not_loaded(cli, check):
    decoder().save_pretrained("a", max_shard_size="10KB")
    shard = next(Path("a").glob("model-00001*"))
    shard.symlink_to(shard.rename("elsewhere").absolute())
    assert "outside its folder" in check("a", "a").said


BYTES = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}
STRIP_TOO_MUCH = {"type": "Strip", "content": "a", "start": 0, "stop": 9}


@pytest.mark.parametrize(
    ("part", "fields"),
    [
        ("model", {"continuing_subword_prefix": "###"}),
        ("decoder", {"type": "Sequence", "decoders": [BYTES, STRIP_TOO_MUCH]}),
    ],
    ids=["on loading", "on decoding"],
)
def test_a_tokenizer_that_panics_gets_a_verdict(check, part, fields):
    a, b = twins(decoder(), byte_tokenizer([("z", "q")]))
    stated = json.loads((b / "tokenizer.json").read_text())[part]
    edit(b / "tokenizer.json", **{part: stated | fields})
    result = check(a, b)
    assert result.code == 1 and "its library panicked" in result.said, result.said
