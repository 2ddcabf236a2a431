"""`parity check REFERENCE CANDIDATE`: the whole verdict, with no test file and no inputs."""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..seals import require_replaceable, write_sealed
from ..verdict.policy import EXIT_CODES, Claim, overall
from .loading import add_accept, add_loading, load, reload_with_like_heads, spec_of
from .output import show

if TYPE_CHECKING:
    from ..results import Check
    from ..sides.specs import Spec

SIDES = ("reference", "candidate")
HOW_TO_KEEP = "--save-inputs FILE writes this input, and --inputs FILE runs it again"
REPEATED = {
    "--ignore": ("GLOB", "leave out these outputs, weights, layers or files"),
    "--rule": ("CANDIDATE=REFERENCE", "pair these two weights or layers, whose names may have a *"),
    "--keep": ("GLOB", "these weights of the candidate have no counterpart"),
    "--drop": ("GLOB", "these weights of the reference have no counterpart"),
}
OUTPUTS = {
    "--json": "write the report as JSON",
    "--html": "write the report as one page",
    "--write-test": "write the same check as a test for pytest",
    "--save-inputs": "write the inputs that show a difference, as .npz for --inputs",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for side in SIDES:
        add(side, metavar=side.upper(), help="a model's folder, file or hub name, or a spec")
    add_loading(parser, SIDES)
    add("--inputs", type=Path, metavar="FILE", help="tensors (.npz, .json) or lines of text (.txt)")
    add("--budget", type=int, metavar="RUNS", help="for probing other inputs; 0 tries none")
    add(
        "--layers",
        type=int,
        metavar="N",
        help="load only the first N blocks of transformers models",
    )
    add("--padding-side", choices=("left", "right"), help="probe padding on this side alone")
    add("--atol", type=float, metavar="X", help="a limit, in place of the measured one")
    add("--rtol", type=float, metavar="X", help="the same, as a share of each reference value")
    for flag, (metavar, text) in REPEATED.items():
        add(flag, action="append", default=[], metavar=metavar, help=f"{text}; may be repeated")
    add_accept(parser)
    add("--verbose", "-v", action="store_true", help="report a difference in full")
    for flag, text in OUTPUTS.items():
        add(flag, type=Path, metavar="FILE", help=text)


def run(args: argparse.Namespace) -> int:
    """The exit code of the verdict. Raises `UsageError` if the two cannot be compared at all."""
    from ..core.heat import WANTED
    from ..inputs.files import read_inputs
    from ..session import Parity

    specs = [spec_of(args, side) for side in SIDES]
    _validate(args)
    if args.layers is not None:
        _keep_first_layers(specs, args.layers)
    options = _options_of_check(args)
    inputs = read_inputs(args.inputs) if args.inputs else None

    # What a model prints must not come before the verdict.
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        before = WANTED.set(bool(args.html))  # only the HTML report shows heat maps
        stack.callback(WANTED.reset, before)
        reference, candidate, warnings = _load_both(specs, stack)
        checks = Parity().check(reference, candidate, inputs=inputs, **options)

    checks = _for_the_command_line(checks, args.save_inputs)
    _report(args, specs, checks, warnings)
    if args.write_test:
        _write_test(args, specs, options)
    if args.save_inputs:
        _save_inputs(args.save_inputs, checks)
    return EXIT_CODES[overall(check.verdict for check in checks)]


def _validate(args: argparse.Namespace) -> None:
    """Refuses what it can before the models are loaded, which may take minutes."""
    from ..core.tolerances import Tolerance

    Claim.of_sameness(args.accept)  # which raises for a name that it does not know
    Tolerance(args.atol, args.rtol)  # and this for a number that is no limit
    if args.budget is not None and args.budget < 0:
        raise UsageError(f"--budget is a count of model runs, so it cannot be {args.budget}")
    taken = _paths_to_read(args)
    for flag, path in _paths_to_write(args).items():
        if path.resolve() in taken:
            raise UsageError(f"{flag}: {path} is named twice; choose another path")
        require_replaceable(path, flag)
        taken.add(path.resolve())


def _paths_to_read(args: argparse.Namespace) -> set[Path]:
    paths = [args.inputs]
    for model in (args.reference, args.candidate):
        after_the_scheme = model.partition(":")[2]
        paths.append(after_the_scheme or model)
    return {Path(path).resolve() for path in paths if path}


def _paths_to_write(args: argparse.Namespace) -> dict[str, Path]:
    """By flag."""
    paths = {flag: getattr(args, flag.removeprefix("--").replace("-", "_")) for flag in OUTPUTS}
    return {flag: path for flag, path in paths.items() if path}


def _keep_first_layers(specs: list[Spec], layers: int) -> None:
    for spec in specs:
        if spec.scheme not in ("hf", "st"):
            raise UsageError(
                f"--layers cuts only transformers' models, and {spec} is none; leave it out"
            )
        spec.options["layers"] = layers


def _options_of_check(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `Parity.check`: only those that were given, as a written test shows them."""
    options = {
        "budget": args.budget,
        "padding_side": args.padding_side,
        "atol": args.atol,
        "rtol": args.rtol,
        "ignore": args.ignore or None,
        "rules": _rules(args) or None,
        "accept": args.accept or None,
    }
    return {name: value for name, value in options.items() if value is not None}


def _rules(args: argparse.Namespace) -> dict[str | None, Any]:
    """`--keep` and `--drop` are as in `parity convert`."""
    rules: dict[str | None, Any] = dict.fromkeys(args.keep)
    for text in args.rule:
        cand_name, _, ref_name = (part.strip() for part in text.partition("="))
        if not (cand_name and ref_name):
            raise UsageError(f"--rule takes CANDIDATE=REFERENCE, as in fc=head.dense, not {text!r}")
        if cand_name in rules:
            raise UsageError(f"--rule: {cand_name!r} is named twice; give it one counterpart")
        rules[cand_name] = ref_name
    if args.drop:
        rules[None] = args.drop
    return rules


def _load_both(specs: list[Spec], stack: ExitStack) -> tuple[Any, Any, list[str]]:
    """The reference and the candidate, which live as long as `stack`, and the loaders' warnings."""
    from ..progress import Progress

    loaded = []
    with Progress("loading", len(SIDES), logs=True) as bar:
        for spec, side in zip(specs, SIDES):
            bar.advance(note=str(spec))
            loaded.append(load(spec, side, stack))
    reload_with_like_heads(specs, loaded, SIDES, stack)
    (reference, ref_warnings), (candidate, cand_warnings) = loaded
    return reference, candidate, [*ref_warnings, *cand_warnings]


def _for_the_command_line(checks: list[Check], saved_inputs: Path | None) -> list[Check]:
    """With no line of a test to point to, and with flags as the way to keep a failing input."""
    advice = f"the input is in {saved_inputs}" if saved_inputs else HOW_TO_KEEP
    return [replace(check, location=None, keep=advice if check.keep else "") for check in checks]


def _report(
    args: argparse.Namespace, specs: list[Spec], checks: list[Check], warnings: list[str]
) -> None:
    from ..report.html_report import html_report
    from ..report.json_report import json_report
    from ..report.outcomes import ReportedTest, RunReport
    from ..report.verdict import verdict

    reference, candidate = (str(spec) for spec in specs)
    show(verdict(checks, [reference, candidate], warnings, verbose=args.verbose))

    # The files are those of a run of pytest that had this one test.
    passed = all(checks)
    status = "passed" if passed else "failed"
    outcome = ReportedTest(
        f"{reference} against {candidate}", status, checks=checks, notes=warnings
    )
    as_a_run = RunReport([outcome], passed, [])
    if args.json:
        write_sealed(args.json, json_report(as_a_run), "--json")
    if args.html:
        write_sealed(args.html, html_report(as_a_run), "--html")


def _write_test(args: argparse.Namespace, specs: list[Spec], options: dict[str, Any]) -> None:
    from ..report.gate import gate, variables

    path = args.write_test
    write_sealed(path, gate(path, specs, args.inputs, options), "--write-test")
    secrets = variables(specs)
    if secrets:
        show(f"\n  {path} holds no secret; it reads {', '.join(secrets)} instead")


def _save_inputs(path: Path, checks: list[Check]) -> None:
    """The last check that has inputs has those that show the difference, if there is one."""
    from ..inputs.files import as_npz

    inputs = [check.inputs for check in checks if check.inputs is not None]
    write_sealed(path, as_npz(inputs[-1]), "--save-inputs")
