"""What a bad argument raises. PyTorch has RuntimeError for most, so its callers may catch that."""


class BadValue(ValueError, RuntimeError):
    """An argument's shape, device or value is not allowed."""


class BadType(TypeError, RuntimeError):
    """An argument's type or dtype is not allowed."""


class BadIndex(IndexError, RuntimeError):
    """A label or a tree's node is out of range."""


class InputChanged(RuntimeError):
    """A backward pass found other values than its forward pass had seen."""

    def __str__(self) -> str:
        return (
            f"an input of {self.args[0]} changed between the forward and the backward pass, as it "
            "does by a write through .data, NumPy or a collective; change a copy instead"
        )
