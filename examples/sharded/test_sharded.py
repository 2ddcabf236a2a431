"""Starts tensor_parallel.py on two ranks, with and without its fault."""

from pathlib import Path

import pytest

from fixtures.ranks import run_on_ranks

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("tensor_parallel.py")


def test_the_port_passes_until_one_rank_drifts(tmp_path):
    codes, (printed, _) = run_on_ranks(tmp_path, SCRIPT, "--fault")
    print(printed)
    before, _, after = " ".join(printed.split()).partition("With a fault on rank 1:")
    assert codes == [1, 1], printed
    assert "parity: 2 checks pass" in before
    assert "1 fault, in model.layers.1.post_attention_layernorm" in after
    assert after.count("differs first on rank 1") == 2
