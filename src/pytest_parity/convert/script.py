"""A conversion as a script of its own: a table of patterns, and a function for each transform.

Every name from a model or a checkpoint is written as a string literal, and never as code.
"""

from __future__ import annotations

import ast
import importlib.util
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..backends import conventions
from ..core.modules import Weight
from ..seals import SEAL
from ..sides.proxy import own_function
from ..weights.links import constant, steps_of
from ..weights.live import Live
from ..weights.mapping import WeightMap
from ..weights.terms import Term
from . import standalone
from .folding import Row, escaped, folded, with_biases

WIDTH = 100
_SCRIPT = '''\
"""Converts a checkpoint of {source} to one of {target}.

    python convert.py SOURCE OUT

SOURCE is a checkpoint, or a model's folder. OUT is a .safetensors file, or a folder.
"""

# Once you change this file, parity no longer replaces it: {seal}

{imports}

{functions}
def rules():
    """Each tensor of the target, from those of the source."""
{rules}


def unused():
    """Tensors of the source that the target does not need."""
{unused}


{tied}DTYPE = {dtype}
UNPICKLE = {unpickle}  # whether the source may hold any object, which runs code from it
SUBFOLDER, VARIANT = {subfolder}, {variant}  # which weights of a folder are the source
OUT_FILE = {out_file}
{left}

{helpers}


{reader}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("out")
    parser.add_argument("--unpickle", action="store_true", default=UNPICKLE, help="if you trust it")
    parser.add_argument("--force", action="store_true", help="replace weights that OUT has already")
    args = parser.parse_args()
    files = checkpoint_files(args.source, SUBFOLDER, VARIANT)
    out = args.out if args.out.endswith(".safetensors") else os.path.join(args.out, OUT_FILE)
    require_free(out, files, args.force)
    tensors = {{}}
    for file in files:
        is_plain = file.endswith(".safetensors")
        tensors |= read_safetensors(file) if is_plain else read_own(file, args.unpickle)
    os.makedirs(os.path.dirname(os.path.abspath(out)), exist_ok=True)
    spare = {{name for name, *_ in unused()}}
    write_safetensors(out, convert(tensors, list(rules()), spare, TIED, DTYPE))


if __name__ == "__main__":
    main()
'''
_NO_READER = """\
def read_own(path, unpickle):
    with np.load(path) as file:
        return {name: file[name].copy for name in file}"""


@dataclass(frozen=True)
class Files:
    """What is known of the files on both sides, beyond what the models say."""

    source_terms: Mapping[str, Term] = field(default_factory=dict)  # a weight, from the file's
    source_keys: Iterable[str] = ()
    target_keys: Mapping[str, str] | None = None  # each with the first name of its weight
    target_terms: Mapping[str, Term] = field(default_factory=dict)  # saved in the place of those
    target_file: str = "model.safetensors"
    subfolder: str = ""
    variant: str = ""
    unpickle: bool = False


def saved_names(model: Live, *, every: bool = True) -> dict[str, str]:
    if model.model.native is None:  # a checkpoint
        return {name: weight.first_name for name, weight in model.weights.items()}
    ask = own_function(conventions.saved_names, model.model.native)
    return dict(ask(model.model.native, every))


def terms_of(found: WeightMap, keys: Mapping[str, str]) -> dict[str, Term | None]:
    """For each of the target's saved names. None for one that the model makes for itself."""
    links = {link.target.first_name: link for link in found.links.values()}
    terms: dict[str, Term | None] = {}
    for key, name in keys.items():
        if (weight := found.target.weights.get(name)) is None:
            continue
        link = links.get(weight.first_name)
        terms[key] = link.as_term() if link else constant(found.target.values(name))
    return terms


def script_of(found: WeightMap, files: Files | None = None) -> str:
    files = files or Files()
    keys = files.target_keys or saved_names(found.target)
    aliases = saved_names(found.source)
    weights = {key: found.target.weights[n] for key, n in keys.items() if n in found.target.weights}

    def from_the_file(step: Term) -> Term | None:
        return files.source_terms.get(step.how) if step.op == "read" else None

    every = _as_saved(terms_of(found, keys), files.target_terms)
    weights |= {key: weights[term.sources[0]] for key, term in files.target_terms.items()}
    terms = {
        key: term.rewritten(from_the_file).simplified()
        for key, term in every.items()
        if term is not None
    }
    needed = {name for term in terms.values() for name in term.sources}
    groups: dict[str, list[str]] = defaultdict(list)
    for key, name in aliases.items():
        groups[name].append(key)
    tied = [names for names in groups.values() if len(names) > 1 and needed.intersection(names)]
    spare = {*aliases, *files.source_keys} - needed - {name for names in tied for name in names}
    dtype = Counter(weights[key].dtype for key in terms).most_common(1)[0][0]
    functions: dict[str, str] = {}
    rules = [*_rules(terms, weights, dtype, functions)]
    reader = found.source.model.backend.reader
    imports, helpers = _parts_of(standalone.__name__)
    left = [f"#   {key!a}\n" for key in every if key not in terms]
    left[:0] = [
        "# Not written, as the target makes them itself or leaves them untrained:\n"
    ] * bool(left)
    return _SCRIPT.format(
        source=_title(found.source),
        target=_title(found.target),
        imports=imports.replace("import itertools", "import argparse\nimport itertools"),
        functions="".join(f"\ndef {name}{body}\n\n" for body, name in functions.items()),
        rules="\n".join(rules),
        unused="\n".join(
            _call("yield from rule", [*map(_literal, each.names), "[]"], each.numbers)
            for each in folded([(escaped(name),) for name in sorted(spare)])
        )
        or "    return []",
        tied=f"# Names of one tensor of the source.\nTIED = {json.dumps(tied, indent=4)}\n",
        dtype=_literal(dtype),
        unpickle=files.unpickle,
        subfolder=_literal(files.subfolder),
        variant=_literal(files.variant),
        out_file=_literal(files.target_file),
        seal=SEAL,
        left="".join(left),
        helpers=helpers,
        reader=_parts_of(reader)[1] if reader else _NO_READER,
    )


def _as_saved(terms: dict[str, Term | None], saved: Mapping[str, Term]) -> dict[str, Term | None]:
    """With the tensors that the target's library saves, in the place of the weights they are of."""

    def converted(step: Term) -> Term | None:
        return terms[step.how] if step.op == "read" else None

    made_of = defaultdict(list)
    for key, term in saved.items():
        made_of[term.sources[0]].append(key)
    replaced = {name for term in saved.values() for name in term.sources}
    result: dict[str, Term | None] = {}
    for name, own in terms.items():
        if name not in replaced:
            result[name] = own
        for key in made_of[name]:
            is_whole = all(terms.get(each) is not None for each in saved[key].sources)
            result[key] = saved[key].rewritten(converted) if is_whole else None
    return result


def _title(model: Live) -> str:
    name = model.layers[0].type
    return name if name.isidentifier() and name.isascii() else "a model"


def _parts_of(module: str) -> tuple[str, str]:
    """The text of its imports, and of all that follows them."""
    spec = importlib.util.find_spec(module)
    text = Path(spec.origin if spec and spec.origin else "").read_text(encoding="utf-8")
    imports = [
        each for each in ast.parse(text).body if isinstance(each, (ast.Import, ast.ImportFrom))
    ]
    lines, end = text.splitlines(), imports[-1].end_lineno
    return "\n".join(lines[imports[0].lineno - 1 : end]), "\n".join(lines[end:]).strip()


def _rules(
    terms: Mapping[str, Term], weights: Mapping[str, Weight], dtype: str, functions: dict[str, str]
) -> Iterator[str]:
    """Also adds to `functions` the name of each, by its code."""
    rows: dict[tuple[str, str, tuple[str, ...]], list[Row]] = defaultdict(list)
    for key, term in terms.items():
        arguments = [*dict.fromkeys(_arguments(term))]
        forms, names = zip(*map(_source, arguments)) if arguments else ((), ())
        function = "" if arguments == [_bare(term)] else _function(term, arguments, functions)
        rows[function, weights[key].dtype, forms].append(
            (escaped(key), *(n for each in names for n in each))
        )
    order = {escaped(key): number for number, key in enumerate(terms)}
    lines = []
    for (function, own, forms), alike in rows.items():
        for names, numbers in with_biases([*folded(alike)]):
            sources = f"[{', '.join(forms)}]".format(*map(_literal, names[1:]))
            given = [_literal(names[0]), sources, *filter(None, [function])]
            given += [f"dtype={_literal(own)}"] * (own != dtype)
            fits = re.compile(".*".join(map(re.escape, re.split(r"\{.*?\}", names[0]))), re.DOTALL)
            place = min(order[row[0]] for row in alike if fits.fullmatch(row[0]))
            lines.append((place, _call("yield from rule", given, numbers)))
    return (line for _, line in sorted(lines))


def _bare(term: Term) -> Term:
    return _bare(term.args[0]) if term.op == "label" else term


def _arguments(term: Term) -> Iterator[Term]:
    member = term.op == "index" and len(term.how) == 1 and isinstance(term.how[0], int)
    whole = (member or (term.op == "stack" and not term.how)) and all(
        a.op == "read" for a in term.args
    )
    if whole or term.op == "read":
        yield term
    else:
        yield from (each for arg in term.args for each in _arguments(arg))


def _source(argument: Term) -> tuple[str, list[str]]:
    """Its code, with a place for each of its names, and those."""
    names = [escaped(name) for name in (a.how for a in argument.args or [argument])]
    if argument.op == "read":
        return "{}", names
    if argument.op == "index":
        return "Member({}, {})", [names[0], str(argument.how[0])]
    (one, *others) = folded([(name,) for name in names])
    if (
        not others
        and list(one.numbers) == ["i"]
        and one.numbers["i"].startswith("range")
        and names == sorted(names, key=lambda n: (len(n), n))
    ):
        return f"Stack({{}}, {one.numbers['i']})", [
            re.sub(r"(?<!\{)\{i\}(?!\})", "{n}", one.names[0])
        ]
    return f"Stack([{', '.join(['{}'] * len(names))}])", names


def _function(term: Term, arguments: list[Term], functions: dict[str, str]) -> str:
    names = ["w"] if len(arguments) == 1 else [f"w{n + 1}" for n in range(len(arguments))]
    variables = dict(zip(arguments, names))
    lines: list[str] = []
    uses = Counter(arg for step in term.walk() for arg in step.args)
    for step in term.walk():
        worth_a_line = step.op == "label" or (uses[step] > 1 and step.args)
        if (
            step not in variables
            and _bare(step) is not _bare(term)
            and worth_a_line
            and step.code(variables) not in variables.values()
        ):
            lines.append(f"    x{len(lines) + 1} = {step.code(variables)}")
            variables[step] = f"x{len(lines)}"
    body = "\n".join([f"({', '.join(names)}):", *lines, f"    return {term.code(variables)}"])
    if body not in functions:
        plain = term.rewritten(
            lambda step: Term.read("", step.shape) if step in arguments else None
        )
        name = re.sub(r"\W+", "_", " ".join(steps_of(plain)).lower()).strip("_")[:60] or "reshape"
        taken = {*functions.values(), *vars(standalone)}
        functions[body] = next(
            n for n in (name, *(f"{name}_{k}" for k in range(2, len(taken) + 3))) if n not in taken
        )
    return functions[body]


def _literal(text: str) -> str:
    plain = text.isascii() and text.isprintable() and not {'"', "\\"} & set(text)
    return f'"{text}"' if plain else ascii(text)


def _call(start: str, arguments: Iterable[str], numbers: Mapping[str, str]) -> str:
    given = [*arguments, *(f"{variable}={code}" for variable, code in numbers.items())]
    line = f"    {start}({', '.join(given)})"
    if len(line) <= WIDTH:
        return line
    if len(line := f"        {', '.join(given)}") <= WIDTH:
        return f"    {start}(\n{line}\n    )"
    return "".join([f"    {start}(\n", *(f"        {each},\n" for each in given), "    )"])
