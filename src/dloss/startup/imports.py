"""Act once somebody else imports a module. `sitecustomize` loads this file without dloss."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[], Any]]] = {}


class _Finder:
    """It finds what the finders after it do, and has the loader report back."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_report(module: ModuleType) -> None:
                load(module)
                for action in _waiting.pop(module.__name__, ()):
                    action()

            spec.loader.exec_module = load_and_report
        return spec


sys.meta_path.insert(0, _Finder())


def once_imported(name: str, action: Callable[[], Any]) -> None:
    if name in sys.modules:
        action()
    else:
        _waiting.setdefault(name, []).append(action)
