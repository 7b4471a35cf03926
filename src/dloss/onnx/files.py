"""Read a model, and write one so that a failure changes no existing file."""

import contextlib
import filecmp
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper

_PAGE = 4096  # A runtime can map a tensor into memory if it starts on a page.


def read(path: Path) -> onnx.ModelProto:
    """The model without its external data, which may not fit in memory."""
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise ValueError("not an ONNX model, or a truncated one") from None


def _external(message: Message) -> Iterator[onnx.TensorProto]:
    """The tensors stored outside the model, wherever in it they are."""
    if isinstance(message, onnx.TensorProto):
        yield from [message] if external_data_helper.uses_external_data(message) else []
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for each in [value] if isinstance(value, Message) else value:
                yield from _external(each)


def _gather(tensors: list[onnx.TensorProto], source: Path, data: Path) -> list[tuple[int, int]]:
    """Copy the tensors' bytes into one file, one at a time, and return where each lies."""
    spans = []
    with data.open("wb") as file:
        for tensor in tensors:
            loaded = onnx.TensorProto()
            loaded.CopyFrom(tensor)
            stated = external_data_helper.ExternalDataInfo(tensor).length
            try:
                external_data_helper.load_external_data_for_tensor(loaded, str(source))
                if stated and len(loaded.raw_data) < stated:
                    raise ValueError("its file is truncated")
            except (onnx.checker.ValidationError, OSError, ValueError) as why:
                raise ValueError(f"cannot read the data of {tensor.name!r}: {why}") from None
            raw = loaded.raw_data
            file.write(bytes(-file.tell() % _PAGE if len(raw) >= _PAGE else -file.tell() % 16))
            spans.append((file.tell(), file.write(raw)))
        file.flush()
        os.fsync(file.fileno())
    return spans


def _place_for(data: Path, path: Path) -> Path:
    """A name beside the model that is free or holds the same bytes: other data may be in use."""
    names = (f"{path.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
    return next(
        place
        for place in map(path.with_name, names)
        if not os.path.lexists(place)
        or (place.is_file() and not place.is_symlink() and filecmp.cmp(data, place, shallow=False))
    )


def write(model: onnx.ModelProto, path: Path, source: Path) -> list[Path]:
    """Save a model whose external data lies in the folder `source`, and return the files.

    Replacing the model's file is the last step, and the only one that changes an existing file.
    """
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")
    if not path.parent.is_dir():
        raise OSError(f"the folder {path.parent} does not exist")
    written, tensors = [path], list(_external(model))
    with (
        tempfile.TemporaryDirectory(prefix=".dloss-", dir=path.parent) as folder,
        contextlib.ExitStack() as undo,
    ):
        draft, data = Path(folder, "model"), Path(folder, "data")
        if tensors:
            spans = _gather(tensors, source, data)
            written.append(place := _place_for(data, path))
            for tensor, (offset, length) in zip(tensors, spans, strict=True):
                del tensor.external_data[:]
                for key, value in ("location", place.name), ("offset", offset), ("length", length):
                    tensor.external_data.add(key=key, value=str(value))
            if not place.exists():
                data.rename(place)
                undo.callback(place.unlink)
        with draft.open("wb") as file:
            file.write(model.SerializeToString())
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
        undo.pop_all()
    return written
