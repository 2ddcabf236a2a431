"""What `Parity` adds to the checks."""

import sys

import pytest

from pytest_parity import Parity, ParityError


def test_a_scripts_exit_does_not_hide_a_divergence():
    def script():
        with Parity() as parity:
            parity.compare("ids", 1, 2)
            sys.exit(0)

    with pytest.raises((ParityError, SystemExit)) as raised:
        script()
    assert raised.type is ParityError


def test_a_checks_own_inputs_replace_the_shared_ones_for_it_alone():
    parity = Parity()
    parity.inputs(1)
    assert not parity.stage("own", abs, lambda x: x, inputs=-1)
    assert parity.stage("shared", abs, lambda x: x)
