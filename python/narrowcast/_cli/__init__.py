"""The narrowcast command. Each module here is a subcommand, with `add_arguments` and `run`."""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from narrowcast._cli import bench, convert, eval, info, tune, verify
from narrowcast._core.library import native


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="narrowcast")
    parser.add_argument("--version", action="version", version=f"narrowcast {native.version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (info, verify, bench, tune, convert, eval):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"narrowcast: warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    # As Ctrl-C does, so that drafts are removed.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return int(arguments.run(arguments) or 0)
    except (ImportError, OSError, RuntimeError, TypeError, ValueError) as error:
        print(f"narrowcast: {str(error).removeprefix('narrowcast: ')}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
