"""Keeps the models' folders and the oracle's answers between runs."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import json
import shutil
import tempfile
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.fields.changes import Change, changed_copy
from benchmarks.fields.models.common import Model
from benchmarks.fields.oracle.effects import Answer, Effect, answer, results_of

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".cache" / "fields"
LIBRARIES = ["torch", "transformers", "diffusers", "tokenizers", "numpy", "pillow", "jinja2"]


class Workspace:
    """One model's folder, built once, and the answers for its changes."""

    def __init__(self, model: Model):
        self.model = model
        home = CACHE / model.name
        # A model's own file counts too, for one that is defined outside these two packages.
        own_file = Path(inspect.getfile(model.build))
        building = _key([own_file, *HERE.glob("models/*.py")])
        using = _key([own_file, HERE / "catalogue.py", *HERE.glob("oracle/*.py")])
        self.folder = home / building / "original"
        self.answers = home / building / f"answers-{using}"
        if not self.folder.exists():
            self._build()
        self.answers.mkdir(exist_ok=True)

    def answer(self, change: Change) -> Answer:
        path = self.answers / _digest([change.file, repr(change.content)])
        if path.exists():
            effect, evidence = json.loads(path.read_text())
            return Answer(Effect(effect), evidence)
        established = self.fresh_answer(change)
        # Renamed into place, so that a run beside this one never reads half of it.
        with tempfile.NamedTemporaryFile("w", dir=self.answers, delete=False) as draft:
            json.dump([established.effect, established.evidence], draft)
        Path(draft.name).replace(path)
        return established

    def fresh_answer(self, change: Change) -> Answer:
        with changed_copy(self.folder, change) as changed:
            return answer(self.expected, self.model.use, changed)

    @functools.cached_property
    def expected(self) -> list[tuple[str, object]]:
        results = list(results_of(self.model.use, self.folder))
        again = answer(results, self.model.use, self.folder)
        if again.effect is not Effect.HARMLESS:
            raise RuntimeError(f"{self.model.name} differs from itself in {again.evidence}")
        return results

    def _build(self) -> None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=self.folder.parent))
        try:
            torch.manual_seed(0)
            self.model.build(draft)
            if not self.folder.exists():  # another run may have built it meanwhile
                draft.rename(self.folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _key(sources: Iterable[Path]) -> str:
    """Of the libraries' versions and the code. Comments and layout do not count."""
    code = [ast.unparse(ast.parse(path.read_bytes())) for path in sorted(set(sources))]
    return _digest([*map(version, LIBRARIES), *code])


def _digest(texts: list[str]) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16]
