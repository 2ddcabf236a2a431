"""What `make gpu` says before it runs anything."""

import pytest

from tests.devices import accelerators


@pytest.fixture
def seen_by_torch(monkeypatch):
    monkeypatch.setattr(accelerators, "jax_platform", lambda: "cpu")
    monkeypatch.setattr(accelerators, "onnx_provider", lambda: accelerators.CPU)
    return lambda device: monkeypatch.setattr(accelerators, "DEVICE", device)


def test_it_stops_where_there_is_none(seen_by_torch):
    seen_by_torch("cpu")
    with pytest.raises(SystemExit, match="No framework in .* sees an accelerator"):
        accelerators.main()


def test_it_names_the_frameworks_that_see_one(seen_by_torch, capsys):
    seen_by_torch("mps")
    accelerators.main()
    assert "torch: mps\nJAX: no accelerator" in capsys.readouterr().out
