"""Time the gradient body beside the native kernel of ONNX Runtime's last training build."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import dloss.onnx

ROWS, CLASSES, THREADS, ROUNDS = 1024, 50257, 2, 5
TARGET = 2.0  # the body's time over the kernel's, at most
NATIVE = ["onnxruntime-training-cpu==1.19.2", "onnx==1.16.2", "numpy<2"]
ROOT = Path(__file__).parent.parent


def _native_python() -> Path:
    """The training build replaces the stock one, so it needs an environment of its own."""
    home = ROOT / ".venv-onnxruntime-training"
    python, marker = home / "bin" / "python", home / "installed"
    if not marker.exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        if subprocess.run([python, "-m", "pip", "install", "--quiet", *NATIVE]).returncode:
            sys.exit(f"cannot install {NATIVE[0]} for this Python; give --native a Python with it")
        marker.touch()
    return python


def _model(forward: bool) -> onnx.ModelProto:
    """The gradient's node, after the loss's if `forward`."""
    value, scores = helper.make_tensor_value_info, ["N", "C"]
    inputs = [
        value("dY", TensorProto.FLOAT, []),
        value("logits" if forward else "log_prob", TensorProto.FLOAT, scores),
        value("label", TensorProto.INT64, ["N"]),
    ]
    how = {"reduction": "mean", "ignore_index": -100}
    loss = helper.make_node(
        "SoftmaxCrossEntropyLoss", ["logits", "label"], ["loss", "log_prob"], **how
    )
    gradient = helper.make_node(
        "SoftmaxCrossEntropyLossGrad",
        ["dY", "log_prob", "label"],
        ["d_logits"],
        domain="com.microsoft",
        **how,
    )
    outputs = [value("d_logits", TensorProto.FLOAT, scores), value("loss", TensorProto.FLOAT, [])]
    nodes = [loss, gradient] if forward else [gradient]
    graph = helper.make_graph(nodes, "step", inputs, outputs[: len(nodes)])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def _cases() -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    rng = np.random.default_rng(0)
    log_prob = rng.standard_normal((ROWS, CLASSES), np.float32)
    log_prob -= np.log(np.exp(log_prob).sum(1, keepdims=True))
    label = rng.integers(CLASSES, size=ROWS)
    feeds = {"dY": np.array(1.5, np.float32), "log_prob": log_prob, "label": label}
    yield "every row kept", feeds
    yield "with the loss before it", {"dY": feeds["dY"], "logits": log_prob, "label": label}
    label[::5] = -100
    yield "a fifth ignored", feeds
    log_prob[::5] = np.nan
    yield "a fifth ignored, holding NaN", feeds


def _measure(pythons: dict[str, Path], folder: Path) -> dict[str, float]:
    """Each rival's median milliseconds. They take turns, in processes that stay up."""
    script, inputs = Path(__file__).with_name("onnx_worker.py"), folder / "inputs.npz"
    with contextlib.ExitStack() as stack:
        workers = {}
        for name, python in pythons.items():
            # -P: this folder's onnx.py must not hide the package.
            command = [python, "-P", script, folder / f"{name}.onnx", inputs, folder / name]
            workers[name] = worker = stack.enter_context(
                subprocess.Popen(
                    [*command, str(THREADS)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
                )
            )
            if not worker.stdout.readline():
                sys.exit(f"{python} could not run the {name}")
        ours, theirs = (np.load(folder / f"{name}.npy") for name in pythons)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)  # Refuse to time a wrong result.
        turns: dict[str, list[float]] = {name: [] for name in workers}
        for _ in range(ROUNDS):
            for name, worker in workers.items():
                time.sleep(0.1)  # The other's threads spin for a while.
                os.write(worker.stdin.fileno(), b"\n")
                turns[name].append(float(worker.stdout.readline()))
    return {name: 1e3 * statistics.median(times) for name, times in turns.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--native", type=Path, help=f"a Python with {NATIVE[0]}; by default one is set up"
    )
    pythons = {"body": Path(sys.executable), "kernel": parser.parse_args().native}
    pythons["kernel"] = pythons["kernel"] or _native_python()
    print(f"SoftmaxCrossEntropyLossGrad, {ROWS}×{CLASSES} float32, on {THREADS} threads")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for case, feeds in _cases():
            model = _model(forward="logits" in feeds)
            onnx.save(model, folder / "kernel.onnx")
            onnx.save(dloss.onnx.expand(model), folder / "body.onnx")
            np.savez(folder / "inputs.npz", **feeds)
            ms = _measure(pythons, folder)
            ratio = ms["body"] / ms["kernel"]
            print(
                f"{case}: body {ms['body']:.1f} ms, kernel {ms['kernel']:.1f} ms, {ratio:.2f}× its "
                f"time (target {TARGET}, {'met' if ratio <= TARGET else 'MISSED'})",
                flush=True,
            )


if __name__ == "__main__":
    main()
