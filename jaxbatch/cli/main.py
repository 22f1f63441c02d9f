"""Picks the subcommand, and turns its errors into one message and an exit status."""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from typing import NoReturn

from jaxbatch import __version__
from jaxbatch.cli import inspect, prepare
from jaxbatch.errors import DataError
from jaxbatch.terminal import escaped, show

_COMMANDS = [inspect, prepare]
_BAD_DATA, _BAD_USAGE, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="jaxbatch", description="Gets data ready for jaxbatch.")
    parser.add_argument("--version", action="version", version=f"jaxbatch {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(commands)
    options = vars(parser.parse_args(argv))
    try:
        options.pop("run")(**options)
    except (DataError, OSError, ImportError, BrokenExecutor) as error:
        return _fail(str(error), _BAD_DATA)
    except ValueError as error:
        return _fail(str(error), _BAD_USAGE)
    except KeyboardInterrupt:
        kept = " Finished files are whole, and a rerun keeps them." if "out" in options else ""
        return _fail(f"Interrupted.{kept}", _INTERRUPTED)
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escaped(message))  # it repeats stray arguments, which may be file names


def _fail(message: str, status: int) -> int:
    show([f"jaxbatch: {message}"], sys.stderr)
    return status
