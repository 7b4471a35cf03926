"""A module whose tree is a buffer, so that whatever moves a module's tensors moves it too."""

import contextlib
import inspect
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dloss.core.errors import BadType, BadValue
from dloss.ops.hsigmoid.tree import Tree, full_array
from dloss.torch import private
from dloss.torch.trees import decode, is_tree, mend, name_of, tree_in

_KEY = "_extra_state"  # Stored state dicts have this key, and some loaders need it to be a buffer.


class TreeModule(private.Module):
    """The buffer is the truth. `_tree` is what it last held, for while it has no memory."""

    weight: nn.Parameter
    _extra_state: Tensor

    @property
    def tree(self) -> Tree:
        """The tree that the layer holds now."""
        if not torch.compiler.is_dynamo_compiling():
            self._remember(tree_in(self._extra_state, self._tree_name))
        return self._tree

    @tree.setter
    def tree(self, tree: Tree) -> None:
        if not isinstance(tree, Tree):
            raise BadType(f"tree must be a dloss.Tree, got {type(tree).__name__}")
        self._hold(tree, self._extra_state.device)

    def _readable_tree(self) -> Tree | None:
        with contextlib.suppress(BadValue):
            return self.tree
        return None

    def _remember(self, tree: Tree) -> None:
        self._tree, self._tree_name = tree, name_of(tree)

    def _hold(self, tree: Tree, device: Any) -> None:
        self._remember(tree)
        super().register_buffer(_KEY, torch.tensor(full_array(tree), device=device))

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        was_meta = name == _KEY and self._extra_state.is_meta
        super().register_buffer(name, tensor, persistent)
        if was_meta and self._readable_tree() is None:  # A loader gave it uninitialised memory.
            self._hold(self._tree, self._extra_state.device)

    def around_conversion(self, convert: Callable[[], Any]) -> None:
        """`to_empty` and `type` would keep the buffer's size and lose its values."""
        before = self._extra_state
        convert()
        if self._extra_state is not before:
            with contextlib.suppress(BadValue):
                self._hold(tree_in(before, self._tree_name), self._extra_state.device)

    def get_extra_state(self) -> Tensor:
        """The buffer itself, since some tools load by writing into a state dict."""
        mend(self._extra_state, self._tree_name)
        return self._extra_state

    def set_extra_state(self, state: Tensor) -> None:
        if state.is_meta:
            return
        tree, stored = decode(state, self._tree), self._extra_state
        if stored.is_meta or not self._readable_tree() or self._tree_name != name_of(tree):
            self._hold(tree, state.device if stored.is_meta else stored.device)

    def around_loading(
        self, load: Callable[[], Any], state: dict[str, Any], prefix: str, missing: list[str]
    ) -> None:
        key = prefix + _KEY
        stored = state.get(key)
        if stored is not None and not getattr(stored, "is_meta", False):
            self._remember(decode(stored, self._tree))  # It raises before a weight is overwritten.
            if not hasattr(stored, "full_tensor"):  # A DTensor can load only its like.
                state[key] = torch.tensor(full_array(self._tree), device=stored.device)
        load()
        if missing.count(key) > 1:  # as a buffer, and as extra state
            missing.remove(key)
        if self._extra_state.is_meta and not self.weight.is_meta:
            self._hold(self._tree, self.weight.device)

    def __getstate__(self) -> dict[str, Any]:
        mend(self._extra_state, self._tree_name)
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "tree" in state:  # The first release's pickles have no buffer.
            self._hold(vars(self).pop("tree"), self.weight.device)
        self._remember(self._tree)


class _Exported(nn.Module):
    """What export leaves of a TreeModule. A plain Module would call its buffer's key unexpected."""

    def set_extra_state(self, state: Tensor) -> None:
        pass


def _is_made_by_a_tracer() -> bool:
    """Whether torch.export or torch.fx is what registers the buffer."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    caller = next((name for name in modules if name not in (__name__, nn.Module.__module__)), "")
    return caller.startswith(("torch.export.", "torch.fx."))


def _accept_key(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    """A loaded program runs none of dloss's code before it is given a state dict, so this must see
    every buffer. It acts only on a tracer's stand-in for a layer, which holds a tree."""
    is_candidate = name == _KEY and type(module) is nn.Module and _is_made_by_a_tracer()
    if is_candidate and buffer is not None and is_tree(buffer):
        module.__class__ = _Exported


nn.modules.module.register_module_buffer_registration_hook(_accept_key)
