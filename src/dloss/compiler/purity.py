"""Tell when a loss's function must trace as it did before, so that it need not run again."""

import builtins
import dis
import functools
import math
from types import CodeType, FunctionType
from typing import Any

_IMMUTABLE = {type(None), bool, int, float, str}
_BUILTINS = "abs all any bool enumerate float int isinstance len max min range sum tuple zip"
_PURE = {id(a) for a in (Any, *map(vars(builtins).get, _BUILTINS.split()))}
_EFFECTS = {"IMPORT_NAME", "STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "LOAD_NAME"}
_DEEPEST = 4  # helpers that call helpers


@functools.lru_cache(1024)
def _globals_read(code: CodeType) -> tuple[str, ...] | None:
    """None if it, or a function inside it, can reach or leave any other state."""
    steps = list(dis.get_instructions(code))
    inner: list[Any] = [_globals_read(a) for a in code.co_consts if isinstance(a, CodeType)]
    writes = any(s.opname == "STORE_DEREF" and s.argval in code.co_freevars for s in steps)
    if writes or None in inner or any(s.opname in _EFFECTS for s in steps):
        return None
    if any(name.startswith("__") for name in code.co_names):
        return None
    return tuple({s.argval for s in steps if s.opname == "LOAD_GLOBAL"}.union(*inner))


def snapshot(function: Any, depth: int = 0) -> tuple[Any, ...] | None:
    """Its code and all that it reads beside its arguments. None if any of that could change
    unnoticed, as a list, a module or an object could."""
    if type(function) is not FunctionType or function.__dict__ or depth > _DEEPEST:
        return None
    if (names := _globals_read(function.__code__)) is None:
        return None
    scope, others = function.__globals__, function.__builtins__
    values = [scope[name] if name in scope else others.get(name, ...) for name in names]
    values += function.__defaults__ or ()
    values += (function.__kwdefaults__ or {}).values()
    try:
        values += [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # The variable has no value yet.
        return None
    found: list[Any] = [function.__code__]
    for a in values:
        if type(a) in _IMMUTABLE or id(a) in _PURE:
            found += type(a), a, a == 0 and str(a)  # 0 has two signs.
        elif a is math:
            found += [each for name, each in vars(math).items() if name[0] != "_"]
        elif helper := snapshot(a, depth + 1):
            found.append(helper)
        else:
            return None
    return tuple(found)
