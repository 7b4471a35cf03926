"""Python runs this at the start of a program under `dloss run`, and of each that it starts.

It imports dloss only once the program imports PyTorch, and an integration only with its library.
"""

import atexit
import functools
import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

_HERE = os.path.dirname(__file__)
_LANGUAGE_MODELS = "ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration"


def _enable() -> None:
    front = sys.modules["dloss.torch"]
    front.enable()
    # The report has their reasons, and the program may make errors of warnings.
    warnings.filterwarnings("ignore", category=front.NotFusedWarning)


def _after(owner: Any, method: str, action: Callable[[Any], None]) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def extended(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        action(self)

    setattr(owner, method, extended)


def _patch_model(model: Any) -> None:
    if any(kind.__name__.endswith(_LANGUAGE_MODELS) for kind in type(model).__mro__):
        importlib.import_module("dloss.transformers.hooks").patch_outermost(model)


def _patch_trl(trainer: Any) -> None:
    if "trl" in sys.modules:
        importlib.import_module("dloss.transformers.trl").patch_trl_if_known()


def _on_models() -> None:
    _after(sys.modules["transformers.modeling_utils"].PreTrainedModel, "post_init", _patch_model)


def _on_trainers() -> None:
    _after(sys.modules["transformers.trainer"].Trainer, "__init__", _patch_trl)


def _report() -> None:
    """A process that the program has started speaks only if dloss ran in it."""
    found = sys.modules["dloss"].report() if "dloss" in sys.modules else None
    is_first = os.environ.get("DLOSS_RUN_PID") == str(os.getpid())
    if os.environ.get("RANK", "0") == "0" and (is_first or (found and any(found))):
        print(f"\n{found or 'dloss has not been called'}", file=sys.stderr)


def _start() -> None:
    spec: Any = importlib.util.spec_from_file_location("imports", os.path.join(_HERE, "imports.py"))
    spec.loader.exec_module(imports := importlib.util.module_from_spec(spec))
    # If the program imports dloss.torch itself, that is unfinished when PyTorch has been imported.
    imports.once_imported("torch", lambda: importlib.import_module("dloss.torch"))
    imports.once_imported("dloss.torch", _enable)
    if os.environ.get("DLOSS_RUN_PATCHES") == "1":
        imports.once_imported("transformers.modeling_utils", _on_models)
        imports.once_imported("transformers.trainer", _on_trainers)
    atexit.register(_report)


if __name__ == "sitecustomize":
    sys.path.remove(_HERE)
    _this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # the one that this hides
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, _this)
    if sys.version_info >= (3, 11) and importlib.util.find_spec("dloss"):  # noqa: UP036
        _start()  # The program may have started another installation of Python.
