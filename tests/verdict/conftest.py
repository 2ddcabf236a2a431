import re
import sys
from types import SimpleNamespace

import pytest

from pytest_parity.cli import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the `parity` command in an empty folder.

    `accepts` are the names that it offers. With `-v`, `place` is the first faulty one.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*args):
        capsys.readouterr()
        code = main(list(map(str, args)))
        out, err = capsys.readouterr()
        assert "unexpected error" not in err, err
        refusal = err.partition(f"parity {args[0]}: ")[2]  # after whatever a library has logged
        said = " ".join(f"{out} {refusal}".split())
        accepts = re.findall(r"--accept (\S+)", said)
        place = next(iter(re.findall(r"^  place +(.*)", out, re.MULTILINE)), None)
        return SimpleNamespace(code=code, out=out, said=said, accepts=accepts, place=place)

    return run


@pytest.fixture
def check(cli):
    """`parity check` with no probing, unless another budget follows."""
    return lambda *args: cli("check", "--budget=0", *args)


@pytest.fixture
def unsure(check):
    """Asserts that these gaps alone keep a check from passing."""

    def run(args, *names):
        result = check(*args)
        assert result.code == 2 and result.out.startswith("UNSURE"), result.said
        assert sorted(result.accepts) == sorted(names), result.said
        accepted = check(*args, *(f"--accept={name}" for name in names))
        assert accepted.code == 0 and "accepted" in accepted.out, accepted.said
        return result

    return run
