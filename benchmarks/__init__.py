"""Benchmarks of dloss beside its peers. docs/benchmarks.md has the method and the figures."""

from pathlib import Path

RESULTS = Path(__file__).parent.parent / "build"
