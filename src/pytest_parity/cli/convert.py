"""`parity convert SOURCE TARGET`: `transfer` from the shell."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..files import require_writable, write_atomically
from .check import add_loading, load, spec_of
from .output import show

if TYPE_CHECKING:
    from ..convert.script import Files
    from ..convert.transfer import Transfer
    from ..runners.specs import Spec

SIDES = ("source", "target")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a model, as for `parity check`, or a file of weights")
    add("target", metavar="TARGET", help="a model, or only its config")
    add("--script", type=Path, metavar="FILE", help="write a converter that needs only numpy")
    add("--out", type=Path, metavar="DIR", help="save the converted model in this new folder")
    add_loading(parser, SIDES)
    add("--inputs", type=Path, metavar="FILE", help="tensors (.npz, .json) or lines of text (.txt)")
    add("--keep", action="append", default=[], metavar="GLOB", help="leave these of the target")
    add("--drop", action="append", default=[], metavar="GLOB", help="leave out these of the source")


def run(args: argparse.Namespace) -> int:
    from ..convert.files import require_new, save
    from ..convert.script import saved_names, script_of

    if args.script:
        require_writable(args.script, "--script")
        if args.script.exists() and not args.script.read_bytes().startswith(b'"""Converts a '):
            raise UsageError(f"--script: {args.script} is there already; choose another path")
    if args.out:
        require_new(args.out)
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        source, target = _source_spec(args), spec_of(args, "target", blank=True)
        result = _converted(args, source, target, stack)
        keys = saved_names(result.target, every=not args.out)
        files = _files(result, args.source, source, keys)
        script = args.script and script_of(result, files)
        if args.out:
            beside = Path(target.under(Path.cwd()).target)
            save(result, keys, args.out, beside if beside.is_dir() else None)
        if script:
            write_atomically(args.script, script)
    written = [f"wrote {path}" for path in (args.script, args.out) if path]
    show("\n".join([repr(result), *(written or ["nothing was written: give --script or --out"])]))
    return 0


def _source_spec(args: argparse.Namespace) -> Spec | None:
    """None for bare weights, which are read with no code of their own."""
    from ..formats.opening import open_checkpoint

    if args.source.endswith("config.json"):
        raise UsageError(f"{args.source} has no weights; name the source first, then the target")
    try:
        return spec_of(args, "source")
    except UsageError:
        with suppress(UsageError):
            if os.path.exists(args.source):
                with open_checkpoint(args.source):
                    return None
        raise


def _converted(
    args: argparse.Namespace, source: Spec | None, target: Spec, stack: ExitStack
) -> Transfer:
    from ..checks.pair import Pair
    from ..convert.transfer import by_runners, transfer
    from ..inputs.first import Side

    rules: dict[Any, Any] = dict.fromkeys(args.keep) | ({None: args.drop} if args.drop else {})
    if source is None:
        try:
            return transfer(args.source, load(target, "target", stack)[0], rules=rules)
        except UsageError as error:
            remedy = "Name the source as a model that can be run, such as fairseq:FILE"
            said = str(error).partition("Give inputs=")
            raise UsageError(
                said[0] + f"{remedy}, or give --keep or --drop" * bool(said[1])
            ) from None
    reference = Side("source", load(source, "source", stack)[0])
    if "blank" in target.options:
        target = replace(
            target, options={**target.options, "blank": reference.interface.task or True}
        )
    pair = Pair(reference, Side("target", load(target, "target", stack)[0]), args.inputs)
    result = by_runners(pair.runners(), rules, pair.mask)
    result.notes += pair.notes[:1] + pair.caveats
    return result


def _files(result: Transfer, given: str, source: Spec | None, keys: dict[str, str]) -> Files:
    from ..convert.files import in_the_file
    from ..convert.script import Files, saved_names

    files = Files(target_keys=keys, unpickle=source is not None and source.kind.safely is None)
    if source is None or not (source.kind.on_hub or source.kind.safely is None):
        return files
    try:
        terms, stored = in_the_file(result.source, source.under(Path.cwd()).target)
    except UsageError:  # the script will say if a tensor is missing
        return files
    firsts = saved_names(result.source)
    known = {firsts.get(name, name) for name in (*stored, *terms)}
    used = (weight.name for link in result.links.values() for weight in link.sources)
    lacking = [name for name in used if firsts.get(name, name) not in known]
    if lacking:
        result.notes.append(
            f"{given} does not hold {lacking[0]} as its model does, so the script needs the "
            "model's own state dict"
        )
        return files
    return replace(files, source_terms=terms, source_keys=stored)
