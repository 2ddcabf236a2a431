"""A conversion as a script of its own: a table of patterns, and a function for each transform."""

from __future__ import annotations

import ast
import importlib.util
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..backends import conventions
from ..core.terms import Term
from ..seals import SEAL
from ..sides.proxy import own_function
from ..weights.formulas.assembly import simplified
from ..weights.formulas.rule_functions import constant, spelled_out
from ..weights.live import Live
from ..weights.models.weight_map import WeightMap
from . import standalone
from .script_rules import RuleTable, literal, unused_rules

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


# Names of one tensor of the source.
TIED = {tied}
DTYPE = {dtype}
UNPICKLE = {unpickle}  # whether the source may hold any object, which runs code from it
SUBFOLDER, VARIANT = {subfolder}, {variant}  # which weights of a folder are the source
OUT_FILE = {out_file}
{unwritten}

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
    ignored = {{name for name, *_ in unused()}}
    write_safetensors(out, convert(tensors, list(rules()), ignored, TIED, DTYPE))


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


def terms_of(weight_map: WeightMap, keys: Mapping[str, str]) -> dict[str, Term | None]:
    """For each of the target's saved names. None for one that the model makes for itself."""
    target = weight_map.target
    links = {link.target.first_name: link for link in weight_map.links.values()}
    terms: dict[str, Term | None] = {}
    for key, name in keys.items():
        if name in target.weights:
            link = links.get(target.weights[name].first_name)
            terms[key] = spelled_out(link.term) if link else constant(target.values(name))
    return terms


def script_of(weight_map: WeightMap, files: Files | None = None) -> str:
    files = files or Files()
    source, target = weight_map.source, weight_map.target
    keys = files.target_keys or saved_names(target)
    source_names = saved_names(source)

    saved = _as_saved(terms_of(weight_map, keys), files.target_terms)
    terms = {
        key: simplified(term.reading(files.source_terms.get))
        for key, term in saved.items()
        if term is not None
    }
    table = RuleTable(terms, _dtypes(target, keys, files.target_terms))

    needed = {name for term in terms.values() for name in term.sources}
    tied = _ties(source_names, needed)
    unused = {*source_names, *files.source_keys}.difference(needed, *tied)

    imports, helpers = _parts_of(standalone.__name__)
    reader = source.model.backend.reader
    return _SCRIPT.format(
        source=_title(source),
        target=_title(target),
        imports=imports.replace("import itertools", "import argparse\nimport itertools"),
        functions=table.functions(),
        rules=table.rules(),
        unused=unused_rules(unused),
        tied=json.dumps(tied, indent=4),
        dtype=literal(table.usual_dtype),
        unpickle=files.unpickle,
        subfolder=literal(files.subfolder),
        variant=literal(files.variant),
        out_file=literal(files.target_file),
        seal=SEAL,
        unwritten=_comment_on([key for key in saved if key not in terms]),
        helpers=helpers,
        reader=_parts_of(reader)[1] if reader else _NO_READER,
    )


def _as_saved(terms: dict[str, Term | None], saved: Mapping[str, Term]) -> dict[str, Term | None]:
    """With the tensors that the target's library saves, in the place of the weights they are of."""
    made_of = defaultdict(list)
    replaced: set[str] = set()
    for key, term in saved.items():
        made_of[term.sources[0]].append(key)
        replaced.update(term.sources)
    result: dict[str, Term | None] = {}
    for name, converted in terms.items():
        if name not in replaced:
            result[name] = converted
        for key in made_of[name]:
            is_whole = all(terms.get(source) is not None for source in saved[key].sources)
            result[key] = saved[key].reading(terms.get) if is_whole else None
    return result


def _dtypes(target: Live, keys: Mapping[str, str], saved: Mapping[str, Term]) -> dict[str, str]:
    weights = target.weights
    dtypes = {key: weights[name].dtype for key, name in keys.items() if name in weights}
    return dtypes | {key: dtypes[term.sources[0]] for key, term in saved.items()}


def _ties(first_names: Mapping[str, str], needed: set[str]) -> list[list[str]]:
    """All the names of each needed tensor that has several."""
    aliases = defaultdict(list)
    for key, first_name in first_names.items():
        aliases[first_name].append(key)
    return [names for names in aliases.values() if len(names) > 1 and needed.intersection(names)]


def _comment_on(unwritten: list[str]) -> str:
    if not unwritten:
        return ""
    lead = "# Not written, as the target makes them itself or leaves them untrained:\n"
    return lead + "".join(f"#   {key!a}\n" for key in unwritten)


def _title(model: Live) -> str:
    name = model.layers[0].type
    return name if name.isidentifier() and name.isascii() else "a model"


def _parts_of(module: str) -> tuple[str, str]:
    """The text of its imports, and of all that follows them."""
    spec = importlib.util.find_spec(module)
    text = Path(spec.origin if spec and spec.origin else "").read_text(encoding="utf-8")
    statements = ast.parse(text).body
    imports = [node for node in statements if isinstance(node, (ast.Import, ast.ImportFrom))]
    start, stop = imports[0].lineno - 1, imports[-1].end_lineno
    lines = text.splitlines()
    return "\n".join(lines[start:stop]), "\n".join(lines[stop:]).strip()
