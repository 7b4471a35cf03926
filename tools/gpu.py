"""Run what matters most on a GPU within a time limit: correctness first, then speed.

Each stage writes its log as it goes, so a run that is cut short keeps what it found.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
_NEEDED = (
    "array_api_compat", "hypothesis", "ml_dtypes", "mpmath", "numba", "platformdirs", "pytest",
    "threadpoolctl", "torch", "triton", "xdist",
)  # fmt: skip
_MOST_WORKERS = 16  # Each holds a CUDA context.
_GRACE = 8  # seconds for an interrupted stage to print its failures


class Stage(NamedTuple):
    name: str
    share: float  # of the time that is left, at most
    arguments: list[str]  # of Python


def _stages(results: Path, interpreted: bool) -> list[Stage]:
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    pytest = ["-m", "pytest", "-v", "--tb=short", f"-n{workers}", "--dist=worksteal", "tests/gpu"]
    left_out = "test_compile.py", "test_kernels_compile", "test_benchmark.py", "test_gpu_code.py"
    chosen = " and not ".join(["(triton or not speech)", *left_out])
    pytest += ["tests/speech", "-k", chosen]
    benchmark = ["-m", "benchmarks.gpu", *["--tiny"] * interpreted]
    doctor = ["-m", "dloss", "doctor", "--framework=torch"]
    return [
        Stage("tests", 0.45, [*pytest, "-m", "not exhaustive"]),
        Stage("compile", 0.25, [*benchmark, "--compile"]),
        Stage("benchmark", 0.7, [*benchmark, f"--json={results / 'benchmark.json'}"]),
        Stage("sweeps", 0.6, [*pytest, "-m", "exhaustive"]),
        Stage("doctor", 1.0, doctor),
    ]


def _stop(process: subprocess.Popen) -> None:
    """End a stage with all of its workers, which would disturb the next one's timings."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(_GRACE)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _run(stage: Stage, seconds: float, log: Path) -> str:
    paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    settings = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    # The stages are parallel already.
    settings |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with log.open("w") as out:
        process = subprocess.Popen(
            [sys.executable, *stage.arguments], cwd=ROOT, env=os.environ | settings,
            stdout=out, stderr=subprocess.STDOUT, start_new_session=True,
        )  # fmt: skip
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        signs = "FAILED", "ERROR", "Traceback", "WRONG"
        return "failed" if any(sign in log.read_text() for sign in signs) else "cut short"
    finally:
        _stop(process)


def _check_setting(interpreted: bool) -> None:
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}; add them to PYTHONPATH")
    if importlib.util.find_spec("liger_kernel") is None:
        print("liger-kernel is not installed, so the benchmark leaves that peer out", flush=True)
    probe = [sys.executable, "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]
    if not interpreted and subprocess.run(probe).returncode:
        sys.exit("PyTorch finds no GPU. TRITON_INTERPRET=1 only shows that the stages run.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "gpu", help="a folder")
    parser.add_argument("--minutes", type=float, default=8)
    args = parser.parse_args()
    end = time.monotonic() + 60 * args.minutes - _GRACE
    interpreted, results = os.environ.get("TRITON_INTERPRET") == "1", args.results.resolve()
    _check_setting(interpreted)
    results.mkdir(parents=True, exist_ok=True)
    summary = {}
    for stage in _stages(results, interpreted):
        begun, log = time.monotonic(), results / f"{stage.name}.log"
        print(f"==== {stage.name}: {log}", flush=True)
        outcome = _run(stage, max(0.0, stage.share * (end - begun)), log)
        summary[stage.name] = {"outcome": outcome, "seconds": round(time.monotonic() - begun)}
        (results / "summary.json").write_text(json.dumps(summary, indent=1))
        print(*log.read_text().splitlines()[-12:], f"==== {outcome}\n", sep="\n", flush=True)
    for name, found in summary.items():
        print(f"{name:10}{found['outcome']:10}{found['seconds']:4} s")
    failed = any(found["outcome"] == "failed" for found in summary.values())
    sys.exit(failed or summary["tests"]["outcome"] != "passed")


if __name__ == "__main__":
    main()
