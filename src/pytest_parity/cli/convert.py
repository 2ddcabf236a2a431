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
from ..phrases import listed
from ..seals import require_replaceable, write_sealed
from ..verdict.policy import Claim
from .loading import add_accept, add_loading, load, spec_of
from .output import show

if TYPE_CHECKING:
    from ..convert.files import SavedAs
    from ..convert.script import Files
    from ..convert.transfer import Transfer
    from ..inputs.shipped import ShippedModel
    from ..sides.specs import Spec

SIDES = ("source", "target")
BY_RUNNING = (
    "Name the source as a model that can be run, such as fairseq:FILE, or give --keep or --drop."
)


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
    add_accept(parser)


def run(args: argparse.Namespace) -> int:
    from ..convert.beside import write_beside
    from ..convert.files import new_folder, require_new, save, saved_as
    from ..convert.script import script_of

    claim = Claim.of_sameness(args.accept)
    if args.script:
        require_replaceable(args.script, "--script")
    if args.out:
        require_new(args.out)
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        specs = _source_spec(args), spec_of(args, "target", blank=True)
        result, source, target = _converted(args, *specs, claim, stack)
        saved = saved_as(result)
        script = args.script and script_of(result, _files(result, args.source, specs[0], saved))
        if args.out:
            config = specs[1].options.get("config")
            with new_folder(args.out) as draft:
                taken = write_beside(source, target, Path(config) if config else None, draft)
                save(result, saved, draft)
            if taken:
                result.notes.append(f"taken from the source: {listed(taken)}")
        if script:
            write_sealed(args.script, script, "--script")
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
    args: argparse.Namespace, source: Spec | None, target: Spec, claim: Claim, stack: ExitStack
) -> tuple[Transfer, ShippedModel | None, ShippedModel]:
    from ..checks.examining.pair import pair_up
    from ..convert.accounting import accounted, require_loaded
    from ..convert.transfer import between_sides, by_names
    from ..inputs.shipped import ShippedModel

    rules: dict[Any, Any] = dict.fromkeys(args.keep) | ({None: args.drop} if args.drop else {})
    if source is None:
        model = load(target, "target", stack)[0]
        return by_names(args.source, model, rules, BY_RUNNING), None, ShippedModel("target", model)
    reference = ShippedModel("source", load(source, "source", stack)[0])
    reference.spare(args.drop)
    require_loaded(reference, claim)
    if "blank" in target.options:
        task = reference.interface.task or True
        target = replace(target, options={**target.options, "blank": task})
    candidate = ShippedModel("target", load(target, "target", stack)[0])
    candidate.spare(args.keep)
    pair = pair_up(reference, candidate, args.inputs)
    result = between_sides(pair.sides, rules, pair.mask)
    result.notes += [pair.notes[0], *accounted(pair, claim, chosen=target.options)]
    return result, reference, candidate


def _files(result: Transfer, given: str, source: Spec | None, saved: SavedAs) -> Files:
    from ..convert.files import in_the_file
    from ..convert.script import Files

    options = source.options if source else {}
    files = Files(
        target_keys=saved.keys,
        target_terms=saved.terms,
        target_file=saved.file,
        subfolder=str(options.get("subfolder") or ""),
        variant=str(options.get("variant") or ""),
        unpickle=source is not None and source.kind.safely is None,
    )
    if source is None or not (source.kind.on_hub or source.kind.safely is None):
        return files
    path = source.under(Path.cwd()).target
    try:
        terms, stored = in_the_file(result.source, os.path.join(path, files.subfolder).rstrip("/"))
    except UsageError:  # the script will say if a tensor is missing
        return files
    lacking = _not_among([*stored, *terms], result)
    if lacking:
        result.notes.append(
            f"{given} does not hold {lacking[0]} as its model does, so the script needs the "
            "model's own state dict"
        )
        return files
    return replace(files, source_terms=terms, source_keys=stored)


def _not_among(names: list[str], result: Transfer) -> list[str]:
    """The source's weights that the conversion reads, and that have none of these names."""
    from ..convert.script import saved_names

    first_names = saved_names(result.source)  # of weights that are tied
    known = {first_names.get(name, name) for name in names}
    used = [weight.name for link in result.links.values() for weight in link.sources]
    return [name for name in used if first_names.get(name, name) not in known]
