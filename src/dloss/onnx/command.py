"""dloss onnx expand IN OUT [--inline]"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from dloss.onnx import files
from dloss.onnx.expansion import UnsupportedOperators, expand


def main(argv: Sequence[str]) -> int:
    """0 on success, 1 if some operators cannot be expanded, and 2 for any other failure."""
    parser = argparse.ArgumentParser("dloss onnx", description="Tools for ONNX models.")
    summary = "make a training graph run on stock ONNX Runtime"
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("expand", help=summary, description=summary)
    command.add_argument("source", metavar="IN", type=Path, help="the training graph")
    command.add_argument("result", metavar="OUT", type=Path, help="where to write the new model")
    command.add_argument(
        "--inline", action="store_true", help="put each function's nodes in place of its calls"
    )
    args = parser.parse_args(argv)
    try:
        original = files.read(args.source)
        weights = files.data_files(original, args.source)
        written = files.write(expand(original, args.inline), args.result, args.source, weights)
    except ValueError as error:
        print(f"dloss: {args.source}: {error}", file=sys.stderr)
        return 1 if isinstance(error, UnsupportedOperators) else 2
    except OSError as error:
        print(f"dloss: {error}", file=sys.stderr)
        return 2
    print("wrote", " and ".join(map(str, written)))
    return 0
