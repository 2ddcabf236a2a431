"""The part of a script that is a conversion's own: its table of rules, and their functions.

Every name from a model or a checkpoint is written as a string literal, and never as code.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ..core.terms import Term
from ..weights.formulas.text import code_of, steps_of
from . import standalone
from .folding import Folded, NameRow, escaped, folded, with_biases

WIDTH = 100
MAX_NAME = 60


class _Recipe(NamedTuple):
    """What the tensors of one rule share."""

    function: str  # its name, or nothing for a copy
    dtype: str  # or nothing for the usual one
    sources: str  # the code of their list, with `{}` for each name


class RuleTable:
    def __init__(self, terms: Mapping[str, Term], dtypes: Mapping[str, str]) -> None:
        self.usual_dtype = Counter(dtypes[key] for key in terms).most_common(1)[0][0]
        self._functions: dict[str, str] = {}  # each one's name, by the code that follows that
        self._position = {escaped(key): position for position, key in enumerate(terms)}
        self._rows: dict[_Recipe, list[NameRow]] = defaultdict(list)
        for key, term in terms.items():
            self._add(key, term, "" if dtypes[key] == self.usual_dtype else dtypes[key])

    def functions(self) -> str:
        return "".join(f"\ndef {name}{code}\n\n" for code, name in self._functions.items())

    def rules(self) -> str:
        """In the order of the target's tensors."""
        lines = []
        for recipe, rows in self._rows.items():
            for rule in with_biases(list(folded(rows))):
                lines.append((self._first_position(rule, rows), _rule_line(recipe, rule)))
        return "\n".join(line for _, line in sorted(lines))

    def _add(self, key: str, term: Term, dtype: str) -> None:
        arguments = list(dict.fromkeys(_arguments(term)))
        is_a_copy = arguments == [_unlabelled(term)]
        function = "" if is_a_copy else self._function_for(term, arguments)
        codes, names = [], [escaped(key)]
        for argument in arguments:
            code, its_names = _source(argument)
            codes.append(code)
            names += its_names
        self._rows[_Recipe(function, dtype, f"[{', '.join(codes)}]")].append(tuple(names))

    def _function_for(self, term: Term, arguments: list[Term]) -> str:
        code = _function_code(term, arguments)
        if code not in self._functions:
            taken = {*self._functions.values(), *vars(standalone)}
            name = _function_name(term, arguments)
            numbered = (f"{name}_{number}" for number in itertools.count(2))
            self._functions[code] = next(
                free for free in itertools.chain([name], numbered) if free not in taken
            )
        return self._functions[code]

    def _first_position(self, rule: Folded, rows: list[NameRow]) -> int:
        fixed_texts = re.split(r"\{.*?\}", rule.names[0])
        fits = re.compile(".*".join(map(re.escape, fixed_texts)), re.DOTALL).fullmatch
        return min(self._position[target] for target, *_ in rows if fits(target))


def unused_rules(names: Iterable[str]) -> str:
    """The body of a function that gives a rule with no sources for each of these names."""
    rules = folded([(escaped(name),) for name in sorted(names)])
    lines = [_call([literal(rule.names[0]), "[]"], rule.numbers) for rule in rules]
    return "\n".join(lines) or "    return []"


def literal(text: str) -> str:
    is_plain = text.isascii() and text.isprintable() and not {'"', "\\"} & set(text)
    return f'"{text}"' if is_plain else ascii(text)


def _rule_line(recipe: _Recipe, rule: Folded) -> str:
    target, *sources = map(literal, rule.names)
    arguments = [target, recipe.sources.format(*sources)]
    if recipe.function:
        arguments.append(recipe.function)
    if recipe.dtype:
        arguments.append(f"dtype={literal(recipe.dtype)}")
    return _call(arguments, rule.numbers)


def _call(arguments: list[str], numbers: Mapping[str, str]) -> str:
    """On one line, on three, or with a line for each argument: the first that fits."""
    arguments = arguments + [f"{variable}={code}" for variable, code in numbers.items()]
    in_a_row = ", ".join(arguments)
    whole = f"    yield from rule({in_a_row})"
    if len(whole) <= WIDTH:
        return whole
    lines = [f"        {in_a_row}"]
    if len(lines[0]) > WIDTH:
        lines = [f"        {argument}," for argument in arguments]
    return "\n".join(["    yield from rule(", *lines, "    )"])


def _unlabelled(term: Term) -> Term:
    while term.op == "label":
        term = term.args[0]
    return term


def _arguments(term: Term) -> Iterator[Term]:
    """What the script loads for a function: tensors, members of stacks, and stacks of tensors."""
    is_a_member = term.op == "index" and len(term.how) == 1 and isinstance(term.how[0], int)
    is_a_stack = term.op == "stack" and term.how == 0
    is_of_tensors = all(arg.op == "read" for arg in term.args)
    if term.op == "read" or ((is_a_member or is_a_stack) and is_of_tensors):
        yield term
    else:
        for arg in term.args:
            yield from _arguments(arg)


def _source(argument: Term) -> tuple[str, list[str]]:
    """Its code, with a place for each of its names, and those."""
    if argument.op == "read":
        return "{}", [escaped(argument.how)]
    names = [escaped(arg.how) for arg in argument.args]
    if argument.op == "index":
        return "Member({}, {})", [names[0], str(argument.how[0])]
    series = _as_a_series(names)
    if series is None:
        return f"Stack([{', '.join(['{}'] * len(names))}])", names
    # The rule's own variable may be i too.
    name = re.sub(r"(?<!\{)\{i\}(?!\})", "{n}", series.names[0])
    return f"Stack({{}}, {series.numbers['i']})", [name]


def _as_a_series(names: list[str]) -> Folded | None:
    """One pattern, if the names count up through a range."""
    series, *others = folded([(name,) for name in names])
    if others or list(series.numbers) != ["i"] or not series.numbers["i"].startswith("range"):
        return None
    is_in_order = names == sorted(names, key=lambda name: (len(name), name))
    return series if is_in_order else None


def _function_code(term: Term, arguments: list[Term]) -> str:
    """All that follows the function's name. A labelled or a repeated step gets its own line."""
    parameters = ["w"] if len(arguments) == 1 else [f"w{n + 1}" for n in range(len(arguments))]
    variables = dict(zip(arguments, parameters))
    lines: list[str] = []
    for step in _worth_a_line(term):
        code = code_of(step, variables)
        if code not in variables.values():
            variables[step] = f"x{len(lines) + 1}"
            lines.append(f"    {variables[step]} = {code}")
    signature = f"({', '.join(parameters)}):"
    return "\n".join([signature, *lines, f"    return {code_of(term, variables)}"])


def _worth_a_line(term: Term) -> Iterator[Term]:
    uses = Counter(arg for step in term.walk() for arg in step.args)
    for step in term.walk():
        is_repeated = uses[step] > 1 and len(step.args) > 0
        if (step.op == "label" or is_repeated) and _unlabelled(step) is not _unlabelled(term):
            yield step


def _function_name(term: Term, arguments: list[Term]) -> str:
    own_steps = term.rewritten(
        lambda step: Term.read("", step.shape) if step in arguments else None
    )
    name = re.sub(r"\W+", "_", " ".join(steps_of(own_steps)).lower())
    return name.strip("_")[:MAX_NAME] or "reshape"
