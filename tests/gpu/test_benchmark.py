import json

import pytest

from benchmarks import gpu, gpu_cases


@pytest.mark.exhaustive
def test_every_case_runs_at_tiny_sizes(tmp_path, capsys):
    gpu.main(["--tiny", "--json", str(tmp_path / "results.json")])
    rows = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert [row["case"] for row in rows] == [case.name for case in gpu_cases.CASES]
    assert all({"dloss", "torch eager", "torch.compile"} <= row["ms"].keys() for row in rows)
    assert "of the copy bandwidth (target 0.9, not judged)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "case"),
    [("cross_entropy", "long rows"), ("dropout", "dropout"), ("linear_cross_entropy", "GPT-2")],
)
def test_a_wrong_gradient_is_not_timed(name, case, monkeypatch):
    right = getattr(gpu_cases.L, name)

    def wrong(x, *args, **kwargs):
        return right(x + 0.1 * (x - x.detach()), *args, **kwargs)

    monkeypatch.setattr(gpu_cases.L, name, wrong)
    with pytest.raises(SystemExit, match="not close"):
        gpu.main(["--tiny", case])
