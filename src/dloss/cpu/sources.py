"""A digest of all the code that can end up in a module's kernels."""

import contextlib
import functools
import hashlib
import pkgutil
import re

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
    """None if dloss was installed without its sources, as in a frozen program.

    Call it while the module is imported: a later edit must not lend its name to older code.
    """
    modules = [module, "dloss.cpu.compiler"]
    if not all(map(_source, modules)):
        return None
    for each in modules:
        modules += [name for name in _imports(each) if name not in modules and _source(name)]
    return hashlib.sha256(b"\0".join(map(_source, modules))).digest()
