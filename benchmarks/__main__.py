"""Run the benchmarks, each in a process of its own: python -m benchmarks [names]"""

import argparse
import subprocess
import sys

NAMES = ("cpu", "sweep", "scaling", "lm", "transformers", "jax", "paddle", "onnx")

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", default=NAMES, help=f"default: {' '.join(NAMES)}")
failed = []
for name in parser.parse_args().names:
    print(f"\n==== benchmarks.{name} ====", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
