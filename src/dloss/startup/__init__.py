"""`dloss run`: start Python with this folder's `sitecustomize` on its path."""

import argparse
import itertools
import os
import re
import sys
from collections.abc import Sequence

_ABOUT = """\
Run a program as `python` would, with PyTorch's losses replaced by dloss's, Hugging Face language
models patched as they are built, and TRL's trainers too. At exit it reports to standard error.
"""


def main(argv: Sequence[str]) -> int:
    usage = "dloss run [--no-patch] (script.py | -m module) [arguments ...]"
    parser = argparse.ArgumentParser("dloss run", usage, _ABOUT)
    parser.add_argument("--no-patch", action="store_true", help="leave models and TRL as they are")
    own = argv[:1] if argv and argv[0].startswith(("--", "-h")) else []
    patches, argv = not parser.parse_args(own).no_patch, argv[len(own) :]
    if not argv:
        parser.error("name a script, or a module after -m")
    for option in itertools.takewhile(lambda word: re.match("-[^mcWX]", word), argv):
        if set(option) & set("IES"):
            parser.error(f"with {option}, Python would not load dloss")
    paths = [os.path.dirname(__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
    added = {"PYTHONPATH": os.pathsep.join(paths), "DLOSS_RUN_PID": str(os.getpid())}
    added["DLOSS_RUN_PATCHES"] = str(int(patches))
    # In place of this process, so the program has its own signals, streams and exit status.
    os.execve(sys.executable, [sys.executable, *argv], os.environ | added)
