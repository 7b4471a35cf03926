"""`dloss run`: start Python with this folder's `sitecustomize` on its path."""

import argparse
import os
import sys
from collections.abc import Sequence

_ABOUT = """\
Run a program as `python` would, with PyTorch's losses replaced by dloss's, Hugging Face language
models patched as they are built, and TRL's trainers too. At exit it reports to standard error.
"""


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "dloss run", "dloss run (script.py | -m module) [arguments ...]", _ABOUT
    )
    program = argv[argv[:1] == ["-m"] :][:1]
    if not program or program[0].startswith("-"):
        parser.parse_args(argv[:1] if program else ())  # It prints any help.
        parser.error("name a script, or a module after -m")
    paths = [os.path.dirname(__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
    added = {"PYTHONPATH": os.pathsep.join(paths), "DLOSS_RUN_PID": str(os.getpid())}
    # In place of this process, so the program has its own signals, streams and exit status.
    os.execve(sys.executable, [sys.executable, *argv], os.environ | added)
