import compileall
import shutil
from pathlib import Path

import pytest

import dloss
from dloss.cpu import cache
from tests.processes import finish, run, start

PROGRAM = """
import sys, dloss
print(round(float(dloss.dropout([1.0] * 40, 0.5, seed=1) @ range(40))), "numba" in sys.modules)
"""
RIGHT = round(float(dloss.dropout([1.0] * 40, 0.5, seed=1) @ range(40)))
COMPILED, CACHED = f"{RIGHT} True\n", f"{RIGHT} False\n"


def test_importing_loads_no_framework_and_no_compiler():
    loaded = run("import sys, dloss; print(*sys.modules)").split()
    assert not {"numba", "llvmlite", "torch", "jax", "paddle", "triton", "onnx"} & set(loaded)


def test_two_processes_compile_at_once_and_a_third_need_not(tmp_path):
    both = [start(PROGRAM, DLOSS_CACHE_DIR=tmp_path) for _ in range(2)]
    assert {finish(process) for process in both} <= {COMPILED, CACHED}
    assert run(PROGRAM, DLOSS_CACHE_DIR=tmp_path) == CACHED
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    assert run(PROGRAM, DLOSS_CACHE_DIR=tmp_path) == COMPILED
    assert run(PROGRAM, DLOSS_CACHE_DIR=tmp_path) == CACHED


@pytest.fixture
def install(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(dloss.__file__).parent, tmp_path / "site" / "dloss", ignore=ignored)


def test_a_read_only_install_with_no_writable_cache(install, tmp_path):
    blocked = tmp_path / "file"  # Nothing can be made under a file, even by root.
    blocked.touch()
    before = sorted(tmp_path.rglob("*"))
    for path in install, *install.rglob("*"):
        path.chmod(0o555)
    homes = dict.fromkeys(
        ["HOME", "XDG_CACHE_HOME", "TMPDIR", "PYTHONPYCACHEPREFIX"], blocked / "x"
    )
    assert run(PROGRAM, PYTHONPATH=install.parent, DLOSS_CACHE_DIR="", **homes) == COMPILED
    assert sorted(tmp_path.rglob("*")) == before


def test_an_edit_or_an_upgrade_never_runs_stale_code(install, tmp_path):
    environment = dict(PYTHONPATH=install.parent, DLOSS_CACHE_DIR=tmp_path / "cache")
    seen = {run(PROGRAM, **environment)}
    upgraded = "import llvmlite; llvmlite.__version__ += '.1'" + PROGRAM
    assert run(upgraded, **environment) == COMPILED
    for file, old, new in (
        ("ops/dropout/cpu.py", "x * scale, 0.0", "x * scale, 100.0"),
        ("ops/dropout/formula.py", "ROUNDS = 10", "ROUNDS = 7"),
        ("cpu/views.py", "return value.to(", "return (-value).to("),
    ):
        (install / file).write_text((install / file).read_text().replace(old, new))
        printed = run(PROGRAM, **environment)
        assert printed.endswith("True\n") and printed not in seen
        seen.add(printed)


def test_a_zipped_release_names_its_kernels_by_its_own_sources(install, tmp_path):
    def digest(name):
        archive = shutil.make_archive(tmp_path / name, "zip", install.parent)
        program = "import dloss.ops.dropout.cpu as m; print(m.__file__, m._drop.sources.hex())"
        file, printed = run(program, PYTHONPATH=archive).split()
        assert file.startswith(archive)
        return bytes.fromhex(printed)

    assert digest("old") == cache.digest("dloss.ops.dropout.cpu")
    (install / "cpu/views.py").write_text((install / "cpu/views.py").read_text() + "# new")
    assert digest("new") != cache.digest("dloss.ops.dropout.cpu")


def test_a_release_without_sources_shares_no_kernel(install, tmp_path):
    compileall.compile_dir(install, quiet=1, legacy=True)
    for source in install.rglob("*.py"):
        source.unlink()
    assert run(PROGRAM, PYTHONPATH=install.parent, DLOSS_CACHE_DIR=tmp_path / "cache") == COMPILED
    assert not (tmp_path / "cache").exists()
