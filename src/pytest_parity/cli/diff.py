"""`parity diff A B [C ...]`: what moved between checkpoints."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import filterfalse
from pathlib import Path

from ..errors import UsageError
from ..seals import require_replaceable, write_sealed
from ..verdict.policy import EXIT_CODES, Claim
from .loading import add_accept
from .output import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="A", help="a checkpoint file, a model folder or a hub name")
    parser.add_argument("others", metavar="B", nargs="+", help="more; every pair is compared")
    parser.add_argument(
        "--threshold",
        type=float,
        default=0.0,
        metavar="X",
        help="count a tensor as changed only if its relative L1 is over X (default: 0)",
    )
    for flag, metavar, text in (
        ("--include", "GLOB", "compare only these tensors or layers; may be repeated"),
        ("--ignore", "GLOB", "leave out these tensors, layers or files; may be repeated"),
        ("--key", "KEY", "the state dict in a nested checkpoint; give one, or one for each file"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=text)
    add_accept(parser)
    parser.add_argument("--all", action="store_true", help="print every tensor, not a summary")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one page of charts")


def run(args: argparse.Namespace) -> int:
    """The exit code of the verdict. Raises `UsageError` if a checkpoint cannot be read."""
    from ..formats.opening import open_checkpoint
    from ..report.diff_html import diff_page
    from ..report.diff_text import cannot_tell, diff_text
    from ..weights.checkpoints.diff import diff

    sources = [args.base, *args.others]
    _validate(args, sources)
    keys = _key_for_each(args.key, sources)
    with ExitStack() as stack:
        opened = [
            stack.enter_context(open_checkpoint(source, key, args.ignore))
            for source, key in zip(sources, keys, strict=True)
        ]
        result = diff(
            opened,
            threshold=args.threshold,
            include=args.include,
            ignore=args.ignore,
            accept=args.accept,
        )
        names = [name for checkpoint in opened for name in checkpoint.names]
    if args.json:
        write_sealed(args.json, json.dumps(result, indent=1, allow_nan=False) + "\n", "--json")
    if args.html:
        write_sealed(args.html, diff_page(result), "--html")
    show(diff_text(result, everything=args.all))
    _warn_of_unused_filters(args, names)
    if result["verdict"] == "unsure":
        print(f"parity diff: {cannot_tell(result)}", file=sys.stderr)
    return EXIT_CODES[result["verdict"]]


def _key_for_each(keys: list[str], sources: list[str]) -> Sequence[str | None]:
    if len(keys) > 1:
        return keys
    shared = keys[0] if keys else None
    return [shared for _ in sources]


def _warn_of_unused_filters(args: argparse.Namespace, names: list[str]) -> None:
    from ..core.names import named_by

    def matches(glob: str) -> bool:
        return any(named_by(name, [glob]) for name in names)

    for flag, globs in (("--include", args.include), ("--ignore", args.ignore)):
        for glob in filterfalse(matches, globs):
            wider = next(filter(matches, (f"*{glob}", f"*{glob}*")), None)
            hint = f"; did you mean {wider!r}?" if wider else ""
            print(f"parity diff: warning: {flag} {glob!r} matches no tensor{hint}", file=sys.stderr)


def _validate(args: argparse.Namespace, sources: list[str]) -> None:
    Claim.of_sameness(args.accept)
    if not 0 <= args.threshold < math.inf:
        raise UsageError(f"--threshold must be a number from 0 up, not {args.threshold}")
    if len(args.key) not in (0, 1, len(sources)):
        raise UsageError(f"give --key once, or once for each of the {len(sources)} checkpoints")
    for flag, output in (("--json", args.json), ("--html", args.html)):
        if output is None:
            continue
        if output.resolve() in {Path(source).resolve() for source in sources}:
            raise UsageError(f"{flag}: {output} is one of the checkpoints; choose another path")
        require_replaceable(output, flag)
    if args.json and args.html and args.json.resolve() == args.html.resolve():
        raise UsageError("--json and --html name one file; give two")
