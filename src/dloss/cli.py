"""The `dloss` command. Each subcommand lives with its feature, and is imported only when run."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from dloss.extras import version

_COMMANDS = {
    "run": ("dloss.startup", "run an unchanged PyTorch program on dloss"),
    "check": ("dloss.testing.command", "find the wrong gradient in a function"),
    "doctor": ("dloss.doctor", "check and time every operator on this machine"),
    "onnx": ("dloss.onnx.command", "make a training graph run on stock ONNX Runtime"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("dloss", description="Tools for losses and their gradients.")
    parser.add_argument("--version", action="version", version=version("dloss") or "not installed")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    try:
        command = importlib.import_module(_COMMANDS[parser.parse_args(argv[:1]).command][0])
    except ImportError as missing_extra:
        parser.exit(2, f"dloss: {missing_extra}\n")
    return command.main(argv[1:])
