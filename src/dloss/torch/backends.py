"""Carry `dloss.backend` to autograd's threads, where a checkpoint runs its forward pass again."""

import torch

from dloss.core.backends import choice, relay
from dloss.torch import private

_KEY = "dloss.backend"


def _send(name: str | None) -> None:
    if not torch.compiler.is_dynamo_compiling():  # A compiled step holds its calls' back ends.
        private.set_for_autograd(_KEY, name)


@private.while_tracing
def _receive() -> str | None:
    return private.get_for_autograd(_KEY)


def connect() -> None:
    relay.send, relay.receive = _send, _receive
    _send(choice.chosen)  # A `pointwise` loss may import this inside a block.
