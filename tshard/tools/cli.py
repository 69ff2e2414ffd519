"""The `tshard` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from tshard.tools import calibrate, doctor
from tshard.tools import plan_command as plan

_COMMANDS: dict[str, tuple[Any, str]] = {
    "doctor": (doctor, "check this machine's versions, back ends, kernels and techniques"),
    "calibrate": (calibrate, "measure a cluster's links and save a cost profile; needs torchrun"),
    "plan": (plan, "print the fastest plan for a transformers model, from its config alone"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tshard", description="Tools for sharded programs.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        status: int = _COMMANDS[args.command][0].run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status
