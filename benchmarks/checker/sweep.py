"""Run many checks, each result appended to a file, so that a sweep outlives a crash and resumes."""

import argparse
import collections
import json
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dloss.testing import Report, UsageError, check_gradients

Row = dict[str, Any]
Jobs = Iterator[tuple[str, Callable[[], Row]]]
SECONDS = 240  # of processor time for one job


def checked(fn: Callable[..., Any], *args: Any, **options: Any) -> Row:
    try:
        report: Report = check_gradients(fn, *args, **options)
    except UsageError as error:
        return {"status": "refused", "report": str(error)}
    causes = sorted({finding.cause for finding in report.findings})
    return {"status": report.status, "causes": causes, "calls": report.calls, "report": str(report)}


def _rows(path: Path) -> dict[str, Row]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {row["name"]: row for row in map(json.loads, lines)}


def _append(path: Path, name: str, row: Row) -> None:
    with path.open("a") as file:
        print(json.dumps({"name": name} | row), file=file)


def _work(jobs: Jobs, path: Path, only: str) -> None:
    done = {name for name, row in _rows(path).items() if row["status"] != "again"}
    for name, job in jobs:
        if name not in done and re.search(only, name):
            _append(path, name, {"status": "crashed"})  # It stands if no other row follows.
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            start = time.perf_counter()
            row = job()
            signal.setitimer(signal.ITIMER_PROF, 0)
            _append(path, name, row | {"seconds": round(time.perf_counter() - start, 2)})


def by_status(rows: list[Row]) -> None:
    """Count by the last word of each name, which is the dtype, and list what did not pass."""
    for dtype in sorted({row["name"].split()[-1] for row in rows}):
        own = [row for row in rows if row["name"].endswith(f" {dtype}")]
        functions = len({row["name"].split()[0] for row in own})
        counts = collections.Counter(row["status"] for row in own)
        print(f"{dtype}: {len(own)} checks of {functions} functions: {dict(counts)}")
    for row in rows:
        if row["status"] in ("failed", "crashed"):
            print(f"    {row['status']}: {row['name']}: {', '.join(row.get('causes', []))}")


def main(jobs: Callable[[], Jobs], summarize: Callable[[list[Row]], None] = by_status) -> None:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("results", type=Path, help="a file of JSON lines; jobs in it are not rerun")
    parser.add_argument("--only", default="", help="a pattern for the names of jobs")
    parser.add_argument("--again", nargs="*", default=[], metavar="STATUS", help="rerun these")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return _work(jobs(), options.results, options.only)
    for name, row in _rows(options.results).items():
        if row["status"] in options.again and re.search(options.only, name):
            _append(options.results, name, {"status": "again"})
    before = _rows(options.results)
    while subprocess.run([*sys.orig_argv, "--worker"], executable=sys.executable).returncode:
        if before == (before := _rows(options.results)):
            sys.exit("the worker fails before any job")
    summarize(list(_rows(options.results).values()))
