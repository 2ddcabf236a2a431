"""The `parity` command."""

from __future__ import annotations

import argparse
import errno
import os
import sys
import traceback
from collections.abc import Sequence

from ..errors import UsageError, WorkerError, panics_as_errors
from . import check, convert, diff, env

COMMANDS = {
    "check": (check, "compare two models: exit 0 if the same, 1 if not, 2 if unsure"),
    "convert": (convert, "convert a model's weights by running both, and write the converter"),
    "diff": (diff, "compare checkpoints: exit 0 if the same, 1 if not, 2 if unsure"),
    "env": (env, "build an environment from conda-forge, and print its interpreter"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="parity", description="Tools for porting models.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (command, text) in COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=text, description=text))
    args = parser.parse_args(argv)
    if sys.stderr is not None and not sys.stderr.isatty():
        os.environ.setdefault("TQDM_DISABLE", "1")  # the loaders' bars would fill a log
    command, _ = COMMANDS[args.command]
    try:
        with panics_as_errors():
            return int(command.run(args))
    except KeyboardInterrupt:
        return 130
    except (UsageError, WorkerError) as error:
        problem = str(error)
    except OSError as error:
        problem = _in_words(error)
    except MemoryError as error:
        problem = f"memory ran out (MemoryError: {error}); free some, or give smaller inputs"
    except Exception:  # Python's own exit code, 1, would read as "the checkpoints differ"
        traceback.print_exc()
        problem = "stopped by the unexpected error above"
    print(f"parity {args.command}: {problem}", file=sys.stderr)
    return 2


def _in_words(error: OSError) -> str:
    where = f"{error.filename}: " if error.filename else ""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "make room, or choose another path" if is_full else "mend that, and run it again"
    return f"{where}{error.strerror or error}; {remedy}"
