"""Which packages are installed, and the message for a front end whose framework is not."""

import importlib.metadata
import importlib.util


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def require(extra: str, *modules: str, note: str = "") -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            message = f"{module} is not installed: install dloss with its extra, dloss[{extra}]"
            raise ModuleNotFoundError(f"{message}. {note}" if note else message, name=module)
