import contextlib
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_parity import UsageError, load
from pytest_parity.sides.specs import Spec
from tests.sides.fuzzing import capped

VALID = ["hf:facebook/wav2vec2-base", "fairseq:~/a.pt", "keras:./a b.keras", "py:a.b:build"]


def test_paths_are_taken_from_the_root_and_names_are_left(tmp_path):
    (tmp_path / "folder").mkdir()
    targets = {
        " hf: org/name ": "org/name",
        "hf:folder": f"{tmp_path}/folder",
        "py:folder:build": "folder:build",
        "keras:a:b.keras": f"{tmp_path}/a:b.keras",
        "fairseq:~/a.pt": f"{Path.home()}/a.pt",
    }
    assert {text: Spec.parse(text).under(tmp_path).target for text in targets} == targets


def test_an_environments_folder_names_its_interpreter(tmp_path):
    spec = Spec.parse("py:a:b", Path(sys.prefix)).under(tmp_path)
    assert spec.python == f"{sys.prefix}/bin/python"


@pytest.mark.parametrize(
    ("text", "python", "message"),
    [
        ("model.pt", None, "start it with one of fairseq:, gguf:, hf:"),
        ("fairsec:model.pt", None, "did you mean 'fairseq:'"),
        ("hf:", None, "names no model"),
        (Path("model.pt"), None, "a spec is a string"),
        ("py:a:b", "~\ud800", "names no interpreter"),
        ("py:a:b", 3.8, "names no interpreter"),
        ("py:a:b", "gone/python", "parity env DIR PACKAGE"),
    ],
)
def test_bad_specs(text, python, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        Spec.parse(text, python).under(tmp_path)


@st.composite
def damaged(draw, texts):
    """One of these texts, with up to 9 characters replaced by something odd."""
    text = draw(st.sampled_from(texts))
    start = draw(st.integers(0, len(text)))
    odd = st.sampled_from([":", "~", "\0", "/", "..", "\ud800", "~\ud800", "x" * 5000])
    replacement = draw(odd | st.text(":/.~ \\\né", max_size=3))
    stop = start + draw(st.integers(0, 9))
    return text[:start] + replacement + text[stop:]


@settings(max_examples=250)
@given(damaged(VALID), st.none() | damaged([sys.executable, "python3", "~/python"]))
def test_a_damaged_spec_is_a_spec_or_a_clear_error(text, python):
    with capped(), contextlib.suppress(UsageError):
        spec = Spec.parse(text, python).under(Path(__file__).parent)
        assert text.strip().startswith(spec.scheme) and spec.target


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("specs")
    (folder / "fuzzed_zoo.py").write_text("def build():\n    return abs")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        assert load("py:fuzzed_zoo:build") is abs
        yield
    del sys.modules["fuzzed_zoo"]


@settings(max_examples=100)
@given(damaged(["py:fuzzed_zoo:build"]))
def test_a_damaged_spec_loads_its_model_or_gives_a_clear_error(zoo, text):
    with capped(), contextlib.suppress(UsageError):
        assert load(text) is abs
