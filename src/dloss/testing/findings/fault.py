"""What every check hands back."""

from dataclasses import dataclass, replace

from dloss.testing.calls.site import Site


@dataclass
class Fault:
    """A finding, before it is put into words."""

    site: Site
    slot: int | None  # None for the value
    cause: str
    message: str = ""
    element: int | None = None
    expected: float | None = None
    got: float | None = None
    warning: bool = False

    def explained_as(self, larger: "Fault") -> "Fault":
        """A larger input tells more about the cause, but a factor may depend on the size."""
        own = self.cause == larger.cause == "constant factor"
        message = self.message if own else larger.message.partition(" The figures")[0]
        return replace(self, cause=larger.cause, message=message, warning=larger.warning)
