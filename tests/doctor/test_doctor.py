import importlib.util
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dloss.torch as L
from dloss import doctor
from dloss.cli import main
from dloss.core import engines
from dloss.testing import frameworks
from dloss.testing.definitions import DEFINITIONS
from dloss.torch import routes
from tests.marks import quick_only
from tests.processes import run

FRAMEWORKS = [
    name for name in ("numpy", "torch", "jax", "paddle") if importlib.util.find_spec(name)
]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(doctor, "_ON_A_CPU", doctor.Size(8, 133, 16))
    monkeypatch.setattr(doctor, "_SECONDS", 0)


@pytest.fixture
def only_cross_entropy(monkeypatch):
    monkeypatch.setattr(doctor, "ROWS", [r for r in doctor.ROWS if r.name == "cross_entropy"])


def examine(capsys, *options):
    status = main(["doctor", "--device=cpu", "--json", *options])
    printed = capsys.readouterr()
    return status, json.loads(printed.out), printed.err


def test_the_table_has_every_operator_and_names_only_cases_that_exist():
    assert {row.name for row in doctor.ROWS} == DEFINITIONS.keys()
    for row in doctor.ROWS:
        cases = DEFINITIONS[row.name].cases(np.random.default_rng(0))
        assert set(row.hard) <= {case.name for case in cases}, row.name


@pytest.mark.parametrize("framework", quick_only(FRAMEWORKS, ["torch"]))
def test_every_operator_is_checked_and_timed(framework, capsys):
    status, report, _ = examine(capsys, f"--framework={framework}")
    (section,) = report["frameworks"]
    assert [said for o in section["operators"] for said in o["faults"] + o["notes"]] == []
    assert (status, report["ok"]) == (0, True) and len(section["operators"]) >= 5
    for found in section["operators"]:
        assert found["cases"] and found["error"] < 1e-5 and found["dloss"], found
        compared = framework != "numpy" and (found["operator"], framework) not in (
            ("hsigmoid_loss", "torch"),
            ("hsigmoid_loss", "jax"),
        )
        assert bool(found["framework"]) == compared, found


def test_the_back_end_that_it_names_is_the_one_that_every_operator_took(capsys, monkeypatch):
    forward, ran = engines.forward, set()
    monkeypatch.setattr(engines, "forward", lambda *a, **k: ran.add(a[2]) or forward(*a, **k))
    _, report, shown = examine(capsys, "--framework=numpy")
    assert ran == {found["backend"] for found in report["frameworks"][0]["operators"]} == {"cpu"}
    assert "cpu: the arrays are on the CPU" in shown


def test_it_says_why_a_gpu_takes_the_formula(monkeypatch):
    def backend(device):
        return frameworks.named("torch").backend(SimpleNamespace(device=torch.device(device)))

    monkeypatch.setattr(routes, "why_no_triton", {7: "no C compiler"}.get)
    assert backend("cuda:7") == ("formula", "no C compiler")
    assert backend("cuda:0")[0] == "triton"
    assert backend("mps") == ("formula", "dloss has no kernels for mps")


@pytest.mark.usefixtures("only_cross_entropy")
@pytest.mark.parametrize("fault", ["gradient", "tails", "exception"])
def test_a_wrong_result_exits_with_1(fault, capsys, monkeypatch):
    right = L.cross_entropy

    def wrong(input, target, ignore_index=-100, reduction="mean"):
        options = dict(ignore_index=ignore_index, reduction=reduction)
        if fault == "exception":
            raise RuntimeError("no kernel image is available")
        if fault == "tails":
            return L.nll_loss(input.log_softmax(1), target, **options)
        return right(input, target, **options) * 1.001 - 0.001 * right(
            input.detach(), target, **options
        )

    monkeypatch.setattr(L, "cross_entropy", wrong)
    status, report, shown = examine(capsys, "--framework=torch")
    (found,) = report["frameworks"][0]["operators"]
    said = {"gradient": "gradient of input", "tails": "loss of accuracy", "exception": "no kernel"}
    assert (status, report["ok"], found["ok"]) == (1, False, False)
    assert said[fault] in " ".join(found["faults"]) and "WRONG" in shown
    assert fault == "exception" or found["error"] > 1e-4


def test_a_device_that_no_framework_has_is_a_wrong_call(capsys):
    assert main(["doctor", "--framework=torch", "--device=abacus"]) == 2
    assert "device 'abacus' cannot be used" in capsys.readouterr().out


def test_numpy_alone():
    program = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "jax", "paddle", "triton", "ml_dtypes"]))
        from dloss.cli import main
        from dloss import doctor
        del doctor.ROWS[1:]
        sys.exit(main(["doctor"]))
    """
    printed = run(program)
    assert "numpy on cpu" in printed and "left out" not in printed
    assert "binary_cross_entropy_with_logits  cpu       right" in printed


@pytest.mark.parametrize(("backend", "status"), [("formula", 0), ("triton", 1)])
def test_the_back_end_in_the_environment_runs_and_is_named_or_its_refusal_is(backend, status):
    program = """
        import json
        from dloss.cli import main
        from dloss.core import engines
        from dloss import doctor
        del doctor.ROWS[1:]
        doctor._ON_A_CPU, forward, ran = doctor.Size(8, 133, 16), engines.forward, set()
        engines.forward = lambda *a, **k: ran.add(a[2]) or forward(*a, **k)
        status = main(["doctor", "--framework=numpy", "--json"])
        print(json.dumps([status, sorted(ran)]))
    """
    *printed, last = run(program, DLOSS_BACKEND=backend).splitlines()
    report = json.loads("".join(printed))
    (found,) = report["frameworks"][0]["operators"]
    assert report["settings"]["DLOSS_BACKEND"] == backend
    assert (found["backend"], found["why"]) == (backend, "DLOSS_BACKEND chose it")
    assert json.loads(last) == [status, [] if status else [backend]]
    if status:  # Triton cannot take NumPy's arrays, and nothing may run in its place.
        assert found["faults"] and all("triton" in fault for fault in found["faults"])
    else:
        assert found["cases"] and found["dloss"] and not found["faults"]
