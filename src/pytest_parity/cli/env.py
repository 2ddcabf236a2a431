"""`parity env`: an environment for a reference that does not install beside today's stack."""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import shutil
import sys
from pathlib import Path

from .. import backends
from ..errors import UsageError
from ..files import write_atomically

# Written last, so that it also tells a finished environment from an interrupted one.
RECEIPT = "conda-meta/parity-packages"
NEEDED = ("python", "numpy")  # by the worker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", type=Path, help="where to build it")
    parser.add_argument(
        "packages", metavar="PACKAGE", nargs="+", help="a conda-forge package, such as python=3.10"
    )


def run(args: argparse.Namespace) -> int:
    folder = args.dir.expanduser().absolute()
    python = folder / "bin" / "python"
    receipt = json.dumps(sorted(args.packages))
    done = folder / RECEIPT
    is_built = python.exists() and done.is_file() and done.read_text() == receipt
    if not is_built:
        _build(folder, args.packages)
        write_atomically(done, receipt)
    print(python)
    return 0


def _build(folder: Path, packages: list[str]) -> None:
    fresh = not folder.exists()
    if not fresh and not _is_empty_or_an_environment(folder):
        raise UsageError(f"{folder} holds other files; name a new or empty folder")
    backends.require("rattler", "env")
    print(f"building {folder} from conda-forge", file=sys.stderr)
    try:
        asyncio.run(_install(folder, packages))
    except BaseException as error:
        if fresh:
            shutil.rmtree(folder, ignore_errors=True)
        if not isinstance(error, Exception):
            raise
        cause = "\n".join(str(error).strip().splitlines()[:12])
        raise UsageError(
            f"could not build it; check the packages' names and versions, and the network.\n{cause}"
        ) from None


def _is_empty_or_an_environment(folder: Path) -> bool:
    if (folder / "conda-meta").is_dir():
        return True
    return folder.is_dir() and not any(folder.iterdir())


async def _install(folder: Path, packages: list[str]) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"], [*packages, *NEEDED], virtual_packages=rattler.VirtualPackage.detect()
    )
    (folder / RECEIPT).unlink(missing_ok=True)
    for record in folder.glob("conda-meta/*.json"):  # a failed build may list what it never wrote
        files = json.loads(record.read_bytes()).get("files", ())
        needed = (folder / name for name in files if not name.endswith(".pyc"))
        if not all(map(os.path.lexists, needed)):
            record.unlink()
    await rattler.install(records, folder, show_progress=sys.stderr.isatty())
