"""What a bad argument raises. PyTorch has RuntimeError for most, so its callers may catch that."""


class BadValue(ValueError, RuntimeError):
    """An argument's shape, device or value is not allowed."""


class BadType(TypeError, RuntimeError):
    """An argument's type or dtype is not allowed."""


class BadIndex(IndexError, RuntimeError):
    """A label or a tree's node is out of range."""
