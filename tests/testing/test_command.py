"""`dloss check`."""

import json
import subprocess
import sys

import pytest

from dloss.cli import main
from dloss.testing import command

KERNELS = """
import torch

print("loading")

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(saved, x):
        saved.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0] ** 2

class Leaky(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x + x.detach())

def entropy(logits, labels, scale=1):
    return torch.nn.functional.cross_entropy(logits, labels) * scale

def batch():
    return torch.randn(3, 4), torch.tensor([0, 3, 1])

def vector():
    return torch.randn(3)

def swamped(x):
    return x.float().sin().sum() + 1e9

def reference(x):
    return x * x * x

def crashing(x):
    x = x.clone()
    x.register_hook(lambda _: __import__("ctypes").string_at(0))
    return x

def fixed_size(x):
    if x.shape != (4, 6):
        __import__("os").abort()
    return x.sin()

def hanging(x):
    __import__("time").sleep(1000)
"""


@pytest.fixture(autouse=True)
def kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "broken.py").write_text("raise OSError('no driver')")


@pytest.fixture
def in_process(monkeypatch):
    """A process of its own would import PyTorch anew."""
    monkeypatch.setattr(command, "_isolated", command.outcome)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("kernels.py:entropy --like cross_entropy --dtype bfloat16", 0, "PASSED"),
        ("kernels.py:entropy --like cross_entropy --strict", 1, "loss of accuracy"),
        ("kernels.py:entropy --like cross_entropy --set scale=1.1", 1, "1.1 times"),
        ("kernels.py:entropy --inputs batch --wrt logits", 0, "PASSED"),
        ("torch.nn.functional:kl_div --like kl_div", 1, "gradient of target: NaN"),
        ("torch.nn:NLLLoss --like nll_loss", 0, "PASSED"),
        ("torch:matmul --shape 2x3 3 --dtype float64", 0, "PASSED"),
        ("kernels.py:Cube --like kernels.py:reference", 1, "0.666667 times"),
        ("kernels.py:Cube --like kernels.py:reference --tolerance 0.4", 0, "PASSED"),
        ("kernels.py:swamped", 3, "INCONCLUSIVE"),
        ("kernels.py", 2, "expected FILE.py:NAME"),
        ("absent.py:f", 2, "no file absent.py"),
        ("kernels.py:absent", 2, "has no absent"),
        ("broken.py:f", 2, "no driver"),
        ("kernels.py:entropy --like entropy", 2, "like must be one of"),
        ("kernels.py:entropy --like cross_entropy --device abacus", 2, "cannot be used"),
    ],
)
def test_exit_status(capsys, line, status, text):
    assert main(["check", *line.split()]) == status
    assert text in capsys.readouterr()[status == 2]


@pytest.mark.parametrize(
    ("line", "factor"),
    [("Cube", 2 / 3), ("Leaky --set in_features=7 --set out_features=2", 1 / 2)],
)
def test_json_holds_a_script_that_runs(capsys, line, factor):
    assert main(["check", *f"kernels.py:{line} --json".split()]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert finding["got"] == pytest.approx(finding["expected"] * factor, rel=1e-3)
    exec(finding["reproduce"], names := {})
    assert names["grad"][*finding["index"]].item() == pytest.approx(finding["got"])


@pytest.mark.parametrize(
    ("line", "subject", "cause"),
    [("crashing", "backward", "crash"), ("hanging --timeout 1", "forward", "hang")],
)
def test_a_crash_or_a_hang_is_a_finding(capsys, line, subject, cause):
    assert main(["check", *f"kernels.py:{line} --json".split()]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["subject"], finding["cause"]) == (subject, cause)
    assert finding["case"] == "x float32[5, 7]"


@pytest.mark.exhaustive
def test_a_crash_on_a_shape_that_was_not_given_is_a_warning(capsys):
    assert main(["check", "kernels.py:fixed_size", "--shape", "4x6", "--json"]) == 0
    (warning,) = json.loads(capsys.readouterr().out)["warnings"]
    assert (warning["cause"], warning["case"]) == ("crash", "x float32[3, 6]")


def test_the_package_runs_as_a_module():
    line = [sys.executable, "-m", "dloss", "check", "kernels.py:Cube"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 1 and "0.666667 times" in done.stdout


def test_the_seed_fixes_the_inputs(capsys, in_process):
    def report(seed):
        main(["check", "kernels.py:Cube", "--inputs", "vector", "--seed", seed])
        return capsys.readouterr().out.partition("FAILED")[2]

    assert report("1") == report("1") != report("2")


def test_a_huge_shape_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "torch:sin", "--shape", "1000000x1000000"])
    assert "more than" in capsys.readouterr().err
