"""`dloss onnx expand IN OUT [--inline]`, which changes no existing file if it fails."""

import argparse
import contextlib
import filecmp
import itertools
import math
import os
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
import onnx_ir
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper

from dloss.onnx.expansion import UnsupportedOperators, expand

_PAGE = 4096  # A runtime can map a tensor into memory if it starts on a page.


def _read(path: Path) -> onnx.ModelProto:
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


def _data_files(model: onnx.ModelProto, path: Path) -> list[Path]:
    """The existing files that hold the external data of the model at `path`."""
    names = {external_data_helper.ExternalDataInfo(tensor).location for tensor in _external(model)}
    return [file for name in sorted(names) if (file := path.parent / name).is_file()]


def _load(tensor: onnx.TensorProto, folder: Path) -> bytes:
    """Only a tensor's shape is sure to tell its size: the key "length" is optional."""
    needed = -(-math.prod(tensor.dims) * onnx_ir.DataType(tensor.data_type).bitwidth // 8)
    loaded = onnx.TensorProto()
    loaded.CopyFrom(tensor)
    length = external_data_helper.ExternalDataInfo(tensor).length or needed
    loaded.external_data.add(key="length", value=str(length))  # The last of a key counts.
    external_data_helper.load_external_data_for_tensor(loaded, str(folder))
    raw = loaded.raw_data
    if len(raw) < max(length, needed):
        raise ValueError(f"it is truncated, to {len(raw)} of {max(length, needed)} bytes")
    return raw[:length]


def _gather(tensors: list[onnx.TensorProto], source: Path, data: Path) -> list[tuple[int, int]]:
    """Copy the tensors' bytes into one file, one at a time, and return where each lies."""
    spans = []
    with data.open("wb") as file:
        for tensor in tensors:
            try:
                raw = _load(tensor, source)
            except (onnx.checker.ValidationError, OSError, TypeError, ValueError) as why:
                raise ValueError(f"cannot read the data of {tensor.name!r}: {why}") from None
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


def _set_mode(draft: Path, replaced: Path, sources: Sequence[Path]) -> None:
    """Give a draft the mode of the file it replaces, closed to any who cannot read a source.

    With nothing to replace, the umask has chosen its mode.
    """
    own = draft.stat()
    mode = stat.S_IMODE(replaced.stat().st_mode if replaced.exists() else own.st_mode)
    for source in map(Path.stat, sources):
        if not source.st_mode & (stat.S_IRGRP if source.st_gid == own.st_gid else stat.S_IROTH):
            mode &= ~stat.S_IRWXG
        if not source.st_mode & stat.S_IROTH:
            mode &= ~stat.S_IRWXO
    draft.chmod(mode)


def _write(model: onnx.ModelProto, path: Path, source: Path, weights: Sequence[Path]) -> list[Path]:
    """Save a model made from the one at `source`, whose data is in `weights`. Return the files.

    Replacing the model's file is the last step, and the only one that changes an existing file.
    """
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")
    if not path.parent.is_dir():
        raise OSError(f"the folder {path.parent} does not exist")
    if path.exists() and any(map(path.samefile, weights)):
        raise OSError(f"{path} holds the weights of {source}; choose another name")
    written, tensors = [path], list(_external(model))
    with (
        tempfile.TemporaryDirectory(prefix=".dloss-", dir=path.parent) as folder,
        contextlib.ExitStack() as undo,
    ):
        draft, data = Path(folder, "model"), Path(folder, "data")
        if tensors:
            spans = _gather(tensors, source.parent, data)
            _set_mode(data, path, [source, *weights])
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
        _set_mode(draft, path, [source])
        draft.replace(path)
        undo.pop_all()
    return written


def main(argv: Sequence[str]) -> int:
    """0 on success, 1 if some operators cannot be expanded, and 2 for any other failure."""
    parser = argparse.ArgumentParser("dloss onnx", description="Tools for ONNX models.")
    summary = "make a training graph run on stock ONNX Runtime"
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("expand", help=summary, description=summary)
    command.add_argument("source", metavar="IN", type=Path, help="the training graph")
    command.add_argument("result", metavar="OUT", type=Path, help="where to write the new model")
    command.add_argument(
        "--inline", action="store_true", help="put each function's nodes in place of its calls"
    )
    args = parser.parse_args(argv)
    try:
        original = _read(args.source)
        weights = _data_files(original, args.source)
        written = _write(expand(original, args.inline), args.result, args.source, weights)
    except ValueError as error:
        print(f"dloss: {args.source}: {error}", file=sys.stderr)
        return 1 if isinstance(error, UnsupportedOperators) else 2
    except OSError as error:
        print(f"dloss: {error}", file=sys.stderr)
        return 2
    print("wrote", " and ".join(map(str, written)))
    return 0
