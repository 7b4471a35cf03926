"""Keep compiled kernels on disk, one file each, named after everything that went into them.

Numba's own cache misses edits in other files, shares an index between processes that race, and
raises where nothing is writable. Loading from this one does not even import Numba.
"""

import _imp
import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import os
import pkgutil
import queue
import re
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from dloss.cpu import target
from dloss.cpu.arguments import ENTRY, Variant

_IMPORT = re.compile(rb"^\s*from (dloss[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def _source(module: str) -> bytes:
    """Read through the package's loader, which may have a zip file behind it."""
    path = module.split(".")[1:]
    for name in "/".join([*path, "__init__.py"]), "/".join(path) + ".py":
        with contextlib.suppress(OSError):
            return pkgutil.get_data("dloss", name) or b""
    return b""


@functools.cache
def _imports(module: str) -> list[str]:
    """The modules that it imports from, and each imported name in case that is a module too."""
    found = []
    for package, names in _IMPORT.findall(_source(module)):
        found += [package, *(package + b"." + name for name in re.findall(rb"\b[a-z]\w*", names))]
    return [name.decode() for name in found]


@functools.cache
def digest(module: str) -> bytes | None:
    """Of all the code that can end up in a module's kernels. None if dloss was installed without
    its sources, as in a frozen program.

    Call it while the module is imported: a later edit must not lend its name to older code.
    """
    modules = [module, "dloss.cpu.compiler"]
    if not all(map(_source, modules)):
        return None
    for each in modules:
        modules += [name for name in _imports(each) if name not in modules and _source(name)]
    return hashlib.sha256(b"\0".join(map(_source, modules))).digest()


_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_DIGEST = hashlib.sha256().digest_size
_loaded: dict[tuple[Any, Variant], tuple[Any, llvm.ExecutionEngine]] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit a compilation half done.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def directory() -> Path:
    return Path(os.environ.get("DLOSS_CACHE_DIR") or platformdirs.user_cache_dir("dloss"))


@functools.cache
def _toolchain() -> tuple[Any, ...]:
    versions = importlib.metadata.version("numba"), llvmlite.__version__
    return *versions, target.processor(), os.environ.get("NUMBA_OPT")


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if hashlib.sha256(data[_DIGEST:]).digest() == data[:_DIGEST]:
            return data[_DIGEST:]
    return None


def _write(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError):  # Without a cache, every process compiles for itself.
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)


def load(code: bytes) -> tuple[Any, llvm.ExecutionEngine]:
    """The function ENTRY of an object file, and what must outlive its calls."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return _FUNCTION(engine.get_function_address(ENTRY)), engine


def _code(body: Callable[..., None], sources: bytes | None, variant: Variant) -> bytes:
    key = repr((sources, _toolchain(), body.__module__, body.__qualname__, variant))
    path = directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.kernel"
    code = _read(path) if sources else None
    if code is None:
        from dloss.cpu.compiler import compile_kernel

        code = target.object_code(compile_kernel(body, variant))
        if sources:
            _write(path, code)
    return code


def run_to_its_end(work: Callable[[], None]) -> None:
    """A signal such as Ctrl-C raises only in the main thread: it ends the wait, not `work`."""
    # Ctrl-C during an import can leave this thread holding the lock that any other needs to import.
    if threading.current_thread() is not threading.main_thread() or _imp.lock_held():
        return work()
    errors: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def report() -> None:
        try:
            work()
        except BaseException as error:
            errors.put(error)
        else:
            errors.put(None)

    # No executor: interrupted as it starts a thread, it can leave that waiting for work forever.
    worker = threading.Thread(target=report, name="dloss")
    try:
        worker.start()
    except RuntimeError:  # No thread can start, as at interpreter exit.
        return work()
    if error := errors.get():
        raise error
    worker.join()


def entry(body: Callable[..., None], sources: bytes | None, variant: Variant) -> Any:
    """The compiled kernel, as a C function of its frame. `sources` is its module's digest."""

    def fetch() -> None:
        with _lock:
            if (body, variant) not in _loaded:
                _loaded[body, variant] = load(_code(body, sources, variant))

    if (body, variant) not in _loaded:
        run_to_its_end(fetch)  # Numba, stopped halfway, stays broken for the process.
    return _loaded[body, variant][0]
