"""Write the API reference in docs/api from the docstrings, as Markdown that reads well anywhere."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "api"
PAGES = {
    "numpy": ("dloss", "NumPy"),
    "losses": ("dloss.losses", "Segmentation and classification"),
    "torch": ("dloss.torch", "PyTorch"),
    "transformers": ("dloss.transformers", "Hugging Face"),
    "jax": ("dloss.jax", "JAX"),
    "paddle": ("dloss.paddle", "Paddle"),
    "onnx": ("dloss.onnx", "ONNX"),
    "testing": ("dloss.testing", "The gradient checker"),
}
_LISTS = "Args", "Attributes", "Raises"


def _signature(name: str, thing: Any) -> str:
    has_arguments = inspect.isroutine(thing) or hasattr(thing, "state_dict")
    if not has_arguments:
        return name
    parameters = inspect.signature(thing).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return textwrap.fill(f"{name}{inspect.Signature(bare)}", 100, subsequent_indent="    ")


def _prose(text: str) -> str:
    """An indented paragraph is a formula."""

    def fenced(found: re.Match[str]) -> str:
        return f":\n\n```text\n{textwrap.dedent(found[1]).rstrip()}\n```\n"

    return re.sub(r"::\n\n((?:    .*\n?)+)", fenced, text)


def _docstring(thing: Any) -> Iterator[str]:
    summary, *parts = re.split(r"(?m)^(\w+):\n", inspect.cleandoc(thing.__doc__))
    yield _prose(summary)
    for title, body in zip(parts[::2], parts[1::2], strict=True):
        body = textwrap.dedent(body).strip()
        if title == "Examples":
            yield f"```pycon\n{body}\n```"
        elif title in _LISTS:
            yield f"**{title}**\n\n" + re.sub(r"(?m)^(\**[\w.]+): ", r"- `\1`: ", body)
        else:
            yield f"**{title}** {body}"


def _entry(name: str, thing: Any, level: str = "##") -> Iterator[str]:
    yield f"{level} {name}"
    if (signature := _signature(name, thing)) != name:
        yield f"```text\n{signature}\n```"
    yield from _docstring(thing)
    if inspect.isclass(thing):
        inherited = {key for base in thing.__mro__[1:] for key in vars(base)}
        for key, member in vars(thing).items():
            is_method = inspect.isroutine(getattr(thing, key, None)) or isinstance(member, property)
            if is_method and key[0] != "_" and key not in inherited:
                yield from _entry(f"{name}.{key}", getattr(thing, key), "###")


def page(stem: str) -> str:
    name, title = PAGES[stem]
    module = importlib.import_module(name)
    names = sorted(module.__all__, key=str.lower)
    parts = [
        "<!-- `make docs` writes this page from the docstrings. -->",
        f"# {title}: {name}",
        inspect.cleandoc(module.__doc__ or "").partition("\n\n")[0],
        ", ".join(f"`{key}`" for key in names),
    ]
    parts += [part for key in names for part in _entry(key, getattr(module, key))]
    return "\n\n".join(part.strip() for part in parts) + "\n"


if __name__ == "__main__":
    for stem in PAGES:
        (FOLDER / f"{stem}.md").write_text(page(stem), "utf-8")
