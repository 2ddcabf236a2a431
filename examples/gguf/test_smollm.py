"""SmolLM2-135M against the files that llama.cpp's tools make of it. Run: pytest examples/gguf"""

import pytest

from fixtures import gguf_files
from pytest_parity.cli import main


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    folder = gguf_files.downloaded(gguf_files.SMOLLM)
    return gguf_files.converted(folder, tmp_path_factory.mktemp("gguf") / "smollm.gguf")


@pytest.fixture(scope="module")
def eight_bits(exact):
    return gguf_files.quantised(exact, "Q8_0")


@pytest.fixture
def check(capsys):
    def run(path, *flags):
        python = str(gguf_files.LLAMA)
        code = main(["check", gguf_files.SMOLLM, str(path), "--candidate-python", python, *flags])
        report = capsys.readouterr().out
        print(report)
        return code, " ".join(report.split())

    return run


@pytest.mark.parametrize("kind", ["F32", "F16", "Q8_0", "Q4_K_M"])
def test_each_file_is_the_same_model(check, exact, kind):
    code, report = check(exact if kind == "F32" else gguf_files.quantised(exact, kind))
    assert code == 0
    assert ("quantising costs" in report) == (kind != "F32")


@pytest.mark.parametrize(
    ("key", "wrong", "right", "cause"),
    [
        ("llama.rope.freq_base", 10_000, "100000", "rope"),
        ("llama.attention.layer_norm_rms_epsilon", 1e-6, "1e-05", "norm-epsilon"),
    ],
)
def test_a_wrong_setting_is_named(check, eight_bits, tmp_path, key, wrong, right, cause):
    code, report = check(gguf_files.with_metadata(eight_bits, tmp_path / "m.gguf", key, wrong))
    assert code == 1
    assert f"cause {cause}:" in report
    assert f"set {key}={right} in the candidate's metadata (confirmed)" in report


def test_unpermuted_queries_and_keys_are_named(check, eight_bits, tmp_path):
    path = gguf_files.with_rows(eight_bits, tmp_path / "m.gguf", gguf_files.unpermuted)
    code, report = check(path, "-v")
    assert code == 1
    assert report.partition(" place blk.")[2].startswith("0.attn_q")
    assert "cause weight-permuted (confirmed):" in report
