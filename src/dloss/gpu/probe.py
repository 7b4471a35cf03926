"""Find out whether Triton works here, before any operator relies on it."""

import os
import shutil

import triton


@triton.jit
def _nothing(unused: int) -> None:
    pass


def launch() -> None:
    """Start an empty kernel on the current device, or raise."""
    # Triton may have this kernel's launcher in its cache, and still need to compile the next.
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if os.name == "posix" and not (triton.knobs.build.impl or any(map(shutil.which, compilers))):
        raise RuntimeError(f"it needs a C compiler, and found no {' or '.join(compilers)}")
    _nothing[(1,)](2)
