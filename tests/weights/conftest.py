import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pytest_parity.checks.weights import weights
from pytest_parity.cli import main
from pytest_parity.core.tensors import Tensor
from pytest_parity.sides.models import open_model
from pytest_parity.weights.models.gradients import GradientMap
from pytest_parity.weights.models.pair_weights import pair_weights


@pytest.fixture
def normal():
    """normal(*shape): seeded float32 noise."""
    rng = np.random.default_rng(0)
    return lambda *shape: torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


@pytest.fixture
def diff(tmp_path, capsys):
    """Runs `parity diff`. A dict among the arguments is saved first, as a torch file."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def run(*arguments):
        words = []
        for index, argument in enumerate(arguments):
            if isinstance(argument, dict):
                torch.save(argument, argument := tmp_path / f"{index}.pt")
            words.append(str(argument))
        report = tmp_path / "diff.json"
        report.unlink(missing_ok=True)
        code = main(["diff", *words, "--json", str(report)])
        out, err = capsys.readouterr()
        result = SimpleNamespace(code=code, out=out, err=err)
        if report.exists():
            result.json = json.loads(report.read_text(), parse_constant=refuse)
            result.pair = result.json["pairs"][0]
            result.tensors = {tensor["a"]: tensor for tensor in result.pair["tensors"]}
            result.how = {(t["a"], t["b"]): t["how"] for t in result.pair["tensors"]}
        return result

    return run


@pytest.fixture
def seeded():
    """Moves every weight and statistic of a torch module off its default."""

    def seed(model, seed=0):
        generator = torch.Generator().manual_seed(seed)
        with torch.no_grad():
            for name, tensor in model.state_dict().items():
                if tensor.is_floating_point():
                    low = 0.5 if name.endswith("running_var") else -0.5
                    tensor.uniform_(low, low + 1, generator=generator)
        return model.eval()

    return seed


@pytest.fixture
def suggested():
    """The rules that a refusal prints, as a user would paste them."""
    return lambda error: eval(str(error.value).partition("  rules=")[2])


@pytest.fixture
def carry():
    """The gradients that the target should have, given the source's."""

    def run(source, target, gradients):
        pairing = GradientMap(pair_weights(open_model(source), open_model(target)))
        entries = pairing.entries(list(gradients), list(pairing.links))
        carried = pairing.carry({name: Tensor.of(g) for name, g in gradients.items()}, entries)
        return {name: tensor.values() for name, tensor in carried.items()}

    return run


@pytest.fixture
def mangle():
    """Fuzzes the readers from these valid files, in a process that a hang or a crash may end."""

    def run(*files, rounds=40):
        command = [sys.executable, Path(__file__).with_name("mangling.py"), str(rounds), *files]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, (done.stdout[-300:], done.stderr)

    return run


@pytest.fixture
def changed(diff):
    """The names that `parity diff` calls changed. `parity.weights` must agree with its verdict."""

    def run(a, b):
        result = diff(a, b)
        assert result.code in (0, 1), result.err
        assert weights(a, b).ok == (result.code == 0)
        alone = [entry["name"] for side in "ab" for entry in result.pair[f"only_{side}"]]
        names = [name for name, tensor in result.tensors.items() if tensor["changed"]] + alone
        assert bool(names) == (result.code == 1)
        return names

    return run
