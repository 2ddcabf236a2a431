"""The manual is true: its samples run, its links lead somewhere, and it names the whole API."""

import argparse
import ast
import copy
import doctest
import inspect
import re
import sys
import textwrap
import types
from dataclasses import dataclass
from pathlib import Path

import pytest

import pytest_parity
from fixtures.manual import PREAMBLES
from pytest_parity import Parity, ledger
from pytest_parity.cli import COMMANDS
from pytest_parity.plugin import pytest_addoption

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = ("examples", "fixtures", "benchmarks")
PAGES = [
    *MANUAL,
    ROOT / "CHANGELOG.md",
    *(page for each in FOLDERS for page in sorted(ROOT.glob(f"{each}/*/README.md"))),
]
FENCE = re.compile(r"^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)
NOT_PYTHON = {"", "text", "console", "sh", "yaml", "toml", "ini", "json"}
# The lines of a report that hold no figure, and so are the same on every machine.
STEADY = re.compile(r"^(?:parity:|  fix|  cause|  ref).*", re.MULTILINE)
SLOW = re.compile(r"hf:|fairseq:|keras|AutoModel|\.bind\(")


def read(path):
    return path.read_text(encoding="utf-8")


def anchors(text):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@dataclass
class Sample:
    page: Path
    line: int
    section: str
    code: str
    shown: str  # the next block, which may be what it prints

    @property
    def keys(self):
        return f"{self.page.name}#{self.section}", self.page.name

    def names(self):
        return next((PREAMBLES[key]() for key in self.keys if key in PREAMBLES), {})

    def is_excerpt(self):
        """Whether it is whole lines of an example or of the source, which `make test` runs."""
        examples = set(ROOT.glob("examples/*/test_*.py")) - set(ROOT.glob("examples/ludwig/*"))
        examples |= set(ROOT.glob("fixtures/tinynet/*.py")) | set(ROOT.glob("src/**/*.py"))
        examples.add(ROOT / "tests/checks/test_extending.py")
        forms = [f"\n{textwrap.indent(self.code, ' ' * depth)}" for depth in (0, 4, 8)]
        return any(form in f"\n{read(path)}" for path in examples for form in forms)


def samples():
    for page in MANUAL:
        text = read(page)
        for fence in FENCE.finditer(text):
            if fence["language"] == "python":
                before = text[: fence.start()]
                code = textwrap.dedent(fence["code"])
                after = FENCE.search(text, fence.end())
                shown = after["code"] if after else ""
                yield Sample(page, before.count("\n") + 1, anchors(before)[-1], code, shown)


SAMPLES = list(samples())


def case(sample):
    marks = [pytest.mark.slow] if SLOW.search(sample.code) else []
    return pytest.param(sample, id=sample.keys[0], marks=marks)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("sample", [case(sample) for sample in SAMPLES])
def test_a_sample_runs(sample, tmp_path, monkeypatch, capsys):
    if sample.is_excerpt():
        return
    monkeypatch.chdir(tmp_path)
    # Blank lines make a traceback's line numbers those of the page.
    code = "\n" * sample.line + sample.code
    if re.search(r"^def test_", code, re.MULTILINE):
        run_in_pytest(code, sample.names(), tmp_path, monkeypatch)
    else:
        names = {"parity": Parity(), "pytest_parity": pytest_parity, **sample.names()}
        before = ledger.now()
        exec(compile(code, sample.page, "exec"), names)
        converted = "checked: the outputs agree" in str(names.get("result"))
        assert ledger.since(before).made or converted, "the sample makes no check"
        assert all(names["parity"].checks), names["parity"].report()
        if "print(" in code and sample.shown.startswith("parity:"):
            assert STEADY.findall(capsys.readouterr().out) == STEADY.findall(sample.shown)


def test_a_sample_that_makes_no_check_does_not_pass(tmp_path, monkeypatch, capsys):
    with pytest.raises(AssertionError, match="makes no check"):
        test_a_sample_runs(Sample(MANUAL[0], 1, "", "x = 1 + 1", ""), tmp_path, monkeypatch, capsys)


def run_in_pytest(code, names, folder, monkeypatch):
    """Not through pytester, which unloads whatever the run imports: a framework loads only once."""
    preamble = types.ModuleType("preamble")
    vars(preamble).update(names, pytest=pytest)
    monkeypatch.setitem(sys.modules, "preamble", preamble)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    file = folder / f"{folder.name}.py"
    file.write_text(f"from preamble import *{code}", encoding="utf-8")
    flags = "--parity --import-mode=importlib -p pytest_parity.plugin -p no:unraisableexception"
    # With --parity, a run that checked nothing does not exit 0.
    assert pytest.main([str(file), *flags.split()]) == 0


def test_every_preamble_serves_a_sample():
    assert set(PREAMBLES) <= {key for sample in SAMPLES for key in sample.keys}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_no_python_escapes_under_another_label(page):
    text = read(page)
    assert "```" not in FENCE.sub("", text)
    for fence in FENCE.finditer(text):
        if fence["language"] != "python":
            assert fence["language"] in NOT_PYTHON
            assert not makes_a_call(textwrap.dedent(fence["code"])), fence["code"]


def makes_a_call(code):
    try:
        return any(isinstance(node, ast.Call) for node in ast.walk(ast.parse(code)))
    except SyntaxError:
        return False


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", read(page)))
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(read(target))):
            broken.append(link)
    assert not broken


def test_the_readme_links_every_page():
    readme = read(MANUAL[0])
    assert not [page.name for page in MANUAL[1:] if f"(docs/{page.name}" not in readme]


API = read(ROOT / "docs/api.md")
CALLS = {
    **{name: value for name, value in vars(Parity).items() if not name.startswith("_")},
    "load": pytest_parity.load,
    "transfer": pytest_parity.transfer,
}


@pytest.mark.parametrize("name", CALLS)
def test_the_api_page_gives_the_arguments_in_order(name):
    (listed,) = re.findall(rf"^\| `{name}\((.*?)\)`", API, re.MULTILINE)
    shared = ("self", "atol", "rtol")  # the page says once that each check takes a tolerance
    actual = [each for each in inspect.signature(CALLS[name]).parameters if each not in shared]
    assert re.findall(r"(?<![=\w])\w+", listed) == actual


def test_the_api_page_names_everything_public():
    assert not [name for name in pytest_parity.__all__ if not re.search(rf"`{name}\b", API)]


def flags_in(text):
    return set(re.findall(r"--[a-z][a-z-]*", text))


def test_the_api_page_names_every_flag_of_the_plugin():
    flags = []
    parser = types.SimpleNamespace(
        getgroup=lambda *_: parser,
        addoption=lambda flag, **_: flags.append(flag),
        addini=lambda *_: None,
    )
    pytest_addoption(parser)
    documented = {flag for flag in flags_in(API) if flag.startswith("--parity")} - {"--parity-"}
    assert documented == set(flags)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_api_page_names_every_flag_of_a_command(command):
    parser = argparse.ArgumentParser(add_help=False)
    COMMANDS[command][0].add_arguments(parser)
    (row,) = re.findall(rf"^\| `parity {command} .*", API, re.MULTILINE)
    assert flags_in(row) == flags_in(parser.format_usage())


@pytest.mark.parametrize("name", [name for name in CALLS if name != "report"])
def test_a_docstring_names_each_argument_and_its_example_runs(name):
    import torch

    text = inspect.getdoc(CALLS[name])
    named = re.findall(r"^    ([\w, ]+):", text.partition("Example:")[0], re.MULTILINE)
    assert set(", ".join(named).split(", ")) == set(inspect.signature(CALLS[name]).parameters) - {
        "self"
    }
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 4)
    ).eval()
    names = {"model": model, "port": copy.deepcopy(model), "x": torch.randn(6, 8), "torch": torch}
    test = doctest.DocTestParser().get_doctest(
        text, {**CALLS, **names, "parity": Parity()}, name, "", 0
    )
    assert test.examples and not doctest.DocTestRunner().run(test).failed
