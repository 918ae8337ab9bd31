"""The ``aiocpu`` command."""

import argparse
import errno
import io
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from .._checks import as_text
from .._errors import AiocpuError
from ..power import PowerMode
from ..topology import Topology
from .describe import describe_plans, describe_topology


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or the process's, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A legacy code page lacks most of a path's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        status: int = args.command(args) if "command" in args else _help(parser)
        sys.stdout.flush()
    except (AiocpuError, OSError, ValueError) as error:
        if _is_closed_pipe(error):  # `| head` has seen enough. Keep the exit's own flush quiet too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        print(as_text(f"aiocpu: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def _is_closed_pipe(error: Exception) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None and error.winerror is None  # as its C library reports one
    return isinstance(error, BrokenPipeError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(as_text(message))  # It quotes arguments, which a shell may take from names.


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="aiocpu", description="An asyncio-native CPU runtime.")
    parser.add_argument("--version", action="version", version=f"aiocpu {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND")

    demo = commands.add_parser("demo", help="compress and hash real files on every core")
    demo.add_argument("folder", nargs="?", metavar="FOLDER", help="default: the standard library")
    demo.set_defaults(command=_demo)

    topology = commands.add_parser("topology", help="show the cores, caches and limits")
    topology.add_argument("--json", action="store_true", help="print Topology.to_dict()")
    topology.set_defaults(command=_topology)

    plan = commands.add_parser("plan", help="show which cores each power mode would use")
    modes = ", ".join(PowerMode)
    plan.add_argument("mode", nargs="?", metavar="MODE", help=f"one of {modes}; default: all")
    plan.add_argument("--threads", type=int, metavar="N", help="the most that one job may use")
    plan.set_defaults(command=_plan)

    snapshot = commands.add_parser("snapshot", help="save what the probe reads, for a bug report")
    snapshot.add_argument("file", metavar="FILE.tar.gz")
    snapshot.set_defaults(command=_snapshot)

    for command in (topology, plan, snapshot):
        command.add_argument(
            "--root", default="/", metavar="PATH", help="read this snapshot, packed or unpacked"
        )
    return parser


def _help(parser: argparse.ArgumentParser) -> int:
    parser.print_help()
    return 0


def _demo(args: argparse.Namespace) -> int:
    from .demo import run_demo

    return run_demo(args.folder)


def _topology(args: argparse.Namespace) -> int:
    topology = Topology.read(args.root)
    print(json.dumps(topology.to_dict()) if args.json else describe_topology(topology))
    return 0


def _plan(args: argparse.Namespace) -> int:
    modes = [PowerMode(args.mode)] if args.mode else list(PowerMode)
    print(describe_plans(Topology.read(args.root), modes, args.threads))
    return 0


def _snapshot(args: argparse.Namespace) -> int:
    from ..topology._snapshot import save_snapshot

    count = save_snapshot(args.file, args.root)
    files = "1 file" if count == 1 else f"{count} files"
    print(as_text(f"Saved {files} to {args.file}, which `aiocpu topology --root` reads."))
    return 0
