"""Source code that shows a fault again."""

import keyword
import re
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dloss.core.checks import dtype_of
from dloss.testing.arguments import bare, mapped
from dloss.testing.calls.run import Values
from dloss.testing.calls.site import Site
from dloss.testing.calls.subject import Subject
from dloss.testing.report import Finding

_MOST_NUMBERS = 160  # Larger inputs are named, not spelled out.
_TOO_LARGE = "# Too large to print: see this finding's .inputs and .upstream, or the JSON."
# These need more than one call to show.
_UNSCRIPTED = ("changed input", "second backward", "shared state", "wrong when alone", "vmap")
_RESERVED = "fn g grad first pullback outputs held copy dloss functools jax jnp np paddle torch"


class _Source(str):
    def __repr__(self) -> str:
        return str(self)


def _number(value: Any, dtype: str = "float64") -> Any:
    if type(value) is not float or (np.isfinite(value) and dtype == "float64"):
        return value
    return _Source(str(np.float32(value)) if np.isfinite(value) else f'float("{value}")')


class _Script:
    """It begins with lines that make the arrays, which are laid out like `arrays`."""

    def __init__(self, subject: Subject, values: Values, arrays: list[Any]) -> None:
        self.subject, self.framework = subject, subject.framework
        self.lines = [subject.framework.preamble({slot.dtype for slot in subject.slots})]
        self.names: list[_Source] = []
        for i, (slot, x) in enumerate(zip(subject.slots, values, strict=True)):
            self.names.append(name := self._variable(slot.name))
            self.lines.append(f"{name} = {self.array(x, slot.dtype, arrays[i], i in subject.wrt)}")
        pairs = zip(subject.slots, self.names, strict=True)
        if held := [f"id(held[{s.name.removeprefix('self.')!r}]): {n}" for s, n in pairs if s.held]:
            module = "fn" + ".func" * (bare(subject.fn) is not subject.fn)
            module += ".__self__" * (bare(subject.fn) is not subject.module)
            self.lines += [
                f"held = dict([*{module}.named_parameters(), *{module}.named_buffers()])",
                f"fn = copy.deepcopy(fn, {{{', '.join(held)}}})",
            ]
            self.lines.insert(0, "import copy")
        named = mapped(self._constant, subject.filled(self.names))
        self.args = [repr(named.pop(name)) for name in subject.positional]
        self.keywords = [f"{k}={a!r}" for k, a in named.items()]
        self.call = f"fn({', '.join(self.args + self.keywords)})"
        if subject.session.random:
            self.lines.append(self.framework.seeding.format(subject.session.seed))

    def _variable(self, path: str) -> _Source:
        name = re.sub(r"^(?=\d)|\W+", "_", path).rstrip("_") or "x"
        while name in self.names or name in _RESERVED.split() or keyword.iskeyword(name):
            name += "_"
        return _Source(name)

    def _constant(self, path: str, value: Any) -> Any:
        if value is None or isinstance(value, (str, int, float)):
            return _number(value)
        if source := self.framework.constant(value):
            return _Source(source)
        name = self._variable(path.lstrip("['"))
        self.lines.insert(0, f"# Bind {name} to the {type(value).__name__} that you gave.")
        return name

    def array(self, x: np.ndarray, dtype: str, like: Any, wanted: bool = False) -> str:
        same = x.size and x.shape == tuple(like.shape)
        shape, strides = x.shape, self.framework.strides(like) if same else None
        if strides:
            stored = np.zeros(1 + np.dot(np.subtract(shape, 1), strides), x.dtype)
            as_strided(stored, shape, np.multiply(strides, x.itemsize))[...], x = x, stored
        numbers = repr(mapped(lambda _, a: _number(a, dtype), x.tolist()))
        source = self.framework.literal(numbers, dtype, like, wanted)
        return self.framework.strided(source, shape, strides, like) if strides else source

    def backward(self, site: Site, slot: int) -> None:
        """Set `g`, the upstream gradient, and then `grad`."""
        subject, call, names = self.subject, self.call, self.names
        made = zip(site.run.split(site.g), site.run.upstreams, strict=True)
        gs = {k: self.array(g, dtype_of(a), a) for k, (g, a) in enumerate(made) if a is not None}
        paths = subject.paths if subject.first else [subject.paths[k] for k in gs]
        if (several := paths != [""]) and self.framework.name != "numpy":
            self.lines.append(f"outputs = lambda r: ({', '.join(f'r{p}' for p in paths)},)")
            call = f"outputs({call})"
        g = ", ".join(gs.values())
        self.lines.append(f"g = ({g},)" if several and not subject.first else f"g = {g}")
        if subject.first is None:
            self.lines.append(self.framework.recipe(call, names[slot], "g", None))
            return
        inner, first = subject.first
        upstream = ", ".join(names[len(inner.slots) :])
        upstream = f"({upstream},)" if several else upstream
        self.lines.append(self.framework.recipe(call, names[first], upstream, (names[slot], "g")))

    def then(self, line: str) -> str:
        return "\n".join([*self.lines, line])

    def checking(self) -> str:
        """It ends by checking these inputs alone."""
        fn = f"functools.partial(fn, {', '.join(self.keywords)})" if self.keywords else "fn"
        self.lines.insert(0, "import dloss.testing" + ", functools" * bool(self.keywords))
        more = self.framework.extra + ", order=2" * bool(self.subject.first)
        return self.then(
            f"print(dloss.testing.check_gradients({fn}, {', '.join(self.args)}{more}))"
        )


def of_finding(site: Site, slot: int | None, finding: Finding) -> str:
    if sum(x.size for x in site.values) + site.g.size > _MOST_NUMBERS:
        return _TOO_LARGE
    script, index = _Script(site.subject, site.values, site.run.arrays), finding.index
    if finding.cause in _UNSCRIPTED or (index is None and slot is not None):
        return script.checking()
    at = f"{list(index)} " if index else ""
    comment = "" if finding.expected is None else f"  # {at}should be {finding.expected:.6g}"
    if slot is None:
        return script.then(f"print({script.call}){comment}")
    script.backward(site, slot)
    return script.then(f"print(grad){comment}")


def of_exception(subject: Subject, values: Values, stage: str) -> str:
    if sum(x.size for x in values) > _MOST_NUMBERS:
        return _TOO_LARGE
    script = _Script(subject, values, [slot.like for slot in subject.slots])
    return script.then(script.call) if stage == "forward" else script.checking()
