"""Count the Triton kernels' instructions, without a GPU: python -m benchmarks.instructions [words]

An H100 moves 3.0 TB/s and issues 33.5e12 thread-instructions a second. So a kernel is bound by
memory while it has fewer than 11 instructions for each byte that it moves. These are counts of the
SASS for sm_90 on the usual path, in bfloat16. They are not timings.
"""

import argparse
import re
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import triton

import dloss
import dloss.torch as L
from tests.gpu.compiling import fixed, labels, leaf, replace_launches

PER_BYTE = 11
SHAPE = 8192, 131072
_HEAD = (4096, 64), (SHAPE[1], 64)


def _head(**options: Any) -> torch.Tensor:
    return L.linear_cross_entropy(*(leaf(*s) for s in _HEAD), labels(_HEAD[0][0]), **options)


def _of_labels(**options: Any) -> torch.Tensor:
    return L.cross_entropy(leaf(*SHAPE), labels(SHAPE[0]), **options)


def _of_two(loss: Callable[..., torch.Tensor], **options: Any) -> torch.Tensor:
    return loss(leaf(*SHAPE), fixed(*SHAPE), **options)


class Case(NamedTuple):
    call: Callable[[], torch.Tensor]
    arrays: int  # of the logits' size, that each pass reads. Backward writes one more.
    allowance: float = 1.0


CASES = {
    "cross entropy": Case(_of_labels, 1),
    "cross entropy, smoothed": Case(partial(_of_labels, label_smoothing=0.1), 1),
    "a head's cross entropy": Case(_head, 1),
    "a head with a softcap": Case(partial(_head, softcap=30.0), 1),
    "BCE": Case(partial(_of_two, L.binary_cross_entropy_with_logits), 2),
    "focal loss": Case(partial(_of_two, L.sigmoid_focal_loss, reduction="mean"), 2),
    "distillation, KL": Case(partial(_of_two, L.distillation_loss), 2),
    "distillation, Jensen-Shannon": Case(
        partial(_of_two, L.distillation_loss, divergence="jensen_shannon"), 2, 1.5
    ),
}


class Line(NamedTuple):
    text: str
    is_predicated: bool
    target: int | None  # the line that it branches to


def _disassembled(kernel: Any) -> tuple[list[Line], int]:
    """And its registers."""
    path = kernel.metadata_group[f"{kernel.name}.cubin"]
    dump = partial(subprocess.check_output, text=True, stderr=subprocess.DEVNULL)
    sass, usage = (
        dump([triton.knobs.nvidia.cuobjdump.path, k, path]) for k in ("-sass", "-res-usage")
    )
    lines = []
    for text in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?) ?;", sass):
        branch = re.search(r"\bBRA\S* (?:!?U?P\d, )?0x([0-9a-f]+)", text)
        lines.append(Line(text, text.startswith("@"), int(branch[1], 16) // 16 if branch else None))
    return lines, int(re.findall(r"REG:(\d+)", usage)[0])


def _shortest(lines: list[Line], first: int, last: int) -> list[str]:
    """The usual way from one line to a later one, which skips every rare case."""
    paths = {first: [lines[first].text]}
    for i in range(first, last):
        if i not in paths:
            continue
        text, is_predicated, target = lines[i]
        goes_on = is_predicated or not (target is not None or text.startswith("EXIT"))
        for k in [i + 1] * goes_on + [target] * (target is not None and i < target <= last):
            if k not in paths or len(paths[i]) + 1 < len(paths[k]):
                paths[k] = [*paths[i], lines[k].text]
    return paths.get(last, [])


def _loaded(path: list[str]) -> int:
    """The elements that it loads in vectors."""
    return sum(int(bits) // 16 for bits in re.findall(r"LDG\.E\.(64|128)", " ".join(path)))


def _usual_paths(lines: list[Line]) -> Iterator[list[str]]:
    """Through each loop that loads without masks of its own, or else through the whole kernel."""
    loops = [(k, i) for i, (_, _, k) in enumerate(lines) if k is not None and k < i]
    paths = [path for loop in loops if _loaded(path := _shortest(lines, *loop))]
    if paths:
        yield from paths[::2]  # Each is followed by one for the pieces that a row's ends cut.
    else:
        ends = [i for i, line in enumerate(lines) if line.text.endswith("EXIT")]
        yield max((_shortest(lines, 0, end) for end in ends), key=len)


def count(kernel: Any, arrays: int) -> tuple[float, int]:
    """Its instructions an element, and its registers."""
    lines, registers = _disassembled(kernel)
    return sum(len(path) * arrays / _loaded(path) for path in _usual_paths(lines)), registers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="count only cases with one of these in their name")
    words, kernels = parser.parse_args().words or [""], []
    replace_launches(90, lambda kernel, *_: kernels.append(kernel))
    for name, (call, arrays, allowance) in CASES.items():
        if not any(word in name for word in words):
            continue
        kernels.clear()
        with dloss.backend("triton"), torch.device("meta"):
            call().backward()
        passes = [k for k in dict.fromkeys(kernels) if k.name not in ("_add", "_spoil")]
        counts = [count(kernel, arrays) for kernel in passes]
        bounds = [2 * PER_BYTE * (arrays + writes) for writes in (0, 1)]
        rows = zip(("forward", "backward"), counts, bounds, strict=True)
        said = [f"{which} {n:.0f} of {most} ({used} registers)" for which, (n, used), most in rows]
        met = sum(n for n, _ in counts) <= allowance * sum(bounds)
        print(f"{name:30}{', '.join(said)}: {'met' if met else 'MISSED'}", flush=True)


if __name__ == "__main__":
    main()
