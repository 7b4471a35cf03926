"""Benchmarks of dloss beside its peers. docs/benchmarks.md has the method and the figures."""

import importlib.util
from pathlib import Path

RESULTS = Path(__file__).parent.parent / "build"
HAS_PADDLE = importlib.util.find_spec("paddle") is not None  # Some platforms have no wheel.
