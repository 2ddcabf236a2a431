"""What every command shares."""

from pytest_parity.cli import diff, main


def test_an_unexpected_error_does_not_exit_as_a_difference_does(monkeypatch, capsys):
    def run(args):
        raise MemoryError("no room")

    monkeypatch.setattr(diff, "run", run)
    assert main(["diff", "a.pt", "b.pt"]) == 2
    out, error = capsys.readouterr()
    assert not out and "MemoryError: no room" in error
