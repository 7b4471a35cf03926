"""A digest of all the code that can end up in a module's kernels."""

import functools
import hashlib
import re
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(rb"^\s*from (dloss[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def _source(module: str) -> bytes:
    path = _ROOT.joinpath(*module.split("."))
    files = path.with_suffix(".py"), path / "__init__.py"
    return b"".join(file.read_bytes() for file in files if file.is_file())


@functools.cache
def _imports(module: str) -> list[str]:
    """The modules that it imports from, and each imported name in case that is a module too."""
    found = []
    for package, names in _IMPORT.findall(_source(module)):
        found += [package, *(package + b"." + name for name in re.findall(rb"\b[a-z]\w*", names))]
    return [name.decode() for name in found]


@functools.cache
def digest(module: str) -> bytes:
    """Call it while the module is imported: a later edit must not lend its name to older code."""
    modules = [module, "dloss.cpu.compiler"]
    for each in modules:
        modules += [name for name in _imports(each) if name not in modules and _source(name)]
    return hashlib.sha256(b"\0".join(map(_source, modules))).digest()
