"""Run the benchmarks, each in a process of its own: python -m benchmarks [names]"""

import argparse
import subprocess
import sys

from benchmarks import HAS_PADDLE, RESULTS

NAMES = (
    "cpu",
    "sweep",
    "scaling",
    "formula",
    "lm",
    "retrieval",
    "deferred",
    "transformers",
    "trl",
    "unchanged",
    "jax",
    "paddle",
    "onnx",
    "speech",
    "instructions",
    "host",
)

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", default=NAMES, help=f"default: {' '.join(NAMES)}")
RESULTS.mkdir(exist_ok=True)
failed = []
for name in parser.parse_args().names:
    print(f"\n==== benchmarks.{name} ====", flush=True)
    if name == "paddle" and not HAS_PADDLE:
        print("skipped: Paddle is not installed")
        continue
    plotted = ["--json", str(RESULTS / f"{name}.json")] if name in ("cpu", "sweep") else []
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *plotted]).returncode:
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
