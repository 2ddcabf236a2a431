"""Another value for a field, plausible for its name and type."""

from __future__ import annotations

import random
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from benchmarks.fields.choices import BY_NAME, NEIGHBOURS, WHEN_UNSET
from benchmarks.fields.models.common import Model

TOKEN_ID = re.compile(r"(^|_)ids?$|token_index$|suppress_tokens$|^sep$|^cls$")
EPSILON = re.compile(r"_eps(ilon)?$")
HEAD = re.compile(r"(For[A-Z]\w+|LMHeadModel)$")
# What transformers writes for a tokenizer that has no limit.
UNLIMITED = 10**20


@dataclass(frozen=True)
class Picker:
    """Picks values for one field of a folder."""

    name: str
    draws: random.Random
    special_tokens: list[str]
    model: Model

    def other_than(self, old):
        choices = _matching(self.name, self.model.choices) or _matching(self.name, BY_NAME)
        if isinstance(old, bool):
            return not old
        if choices:
            return self._another_of(choices, old)
        if old is None or old == []:
            return self._for_unset()
        if isinstance(old, list):
            return self._with_one_changed(old)
        if isinstance(old, str):
            return self._other_text(old)
        if isinstance(old, int):
            return self._other_integer(old)
        return self._other_float(old)

    def _another_of(self, choices: list, old):
        return self.draws.choice([choice for choice in choices if choice != old])

    def _for_unset(self):
        if self.name.endswith("_token"):
            return self._another_of(self.special_tokens, None)
        return _matching(self.name, WHEN_UNSET) or True

    def _with_one_changed(self, old: list) -> list:
        new = list(old)
        index = self.draws.randrange(len(old))
        new[index] = self.other_than(old[index])
        return new

    def _other_text(self, old: str) -> str:
        neighbours = {**NEIGHBOURS, **self.model.neighbours}
        if old in neighbours:
            return neighbours[old]
        if self.name == "architectures":
            return HEAD.sub("Model", old)
        if old.endswith("Tokenizer"):
            return "TokenizersBackend"
        if self.name == "Regex":
            # Runs become single characters.
            return old.replace("+", "", 1)
        # An added token is renamed, and a role such as eos_token goes to another token.
        if old in self.special_tokens and self.name != "content":
            return self._another_of([*self.special_tokens, "!"], old)
        if len(old) <= 1:
            return "_"
        return f"{old[:-1]}2{old[-1]}"

    def _other_integer(self, old: int) -> int:
        if old <= 0:
            return old + 1
        if TOKEN_ID.search(self.name):
            return old - 1  # the next one up may be past the vocabulary
        if old > UNLIMITED:
            return 32
        if old == 1:
            return 2
        return self.draws.choice([old // 2, old * 2])

    def _other_float(self, old: float) -> float:
        if old == 0:
            return 0.1
        if EPSILON.search(self.name):
            # Keras's default. A smaller step is on the edge of rounding, where no verdict is wrong.
            return 1e-3
        if abs(old) <= 1:
            return old / 2  # it may be a probability
        return self.draws.choice([old / 2, old * 2])


def _matching(name: str, by_pattern: Mapping[str, object]):
    for pattern, value in by_pattern.items():
        if fnmatchcase(name, pattern):
            return value
    return None
