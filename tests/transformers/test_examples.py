"""The two examples from their command lines, on tiny local models."""

import re
import sys

import pytest
from matplotlib.image import imread
from transformers import AutoModelForCausalLM

from examples import distil, finetune
from tests.transformers.models import tiny, tokenizer


def save(folder, model, prefix="w"):
    tokenizer(prefix).save_pretrained(folder)
    model.save_pretrained(folder)


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    save("student", tiny(num_hidden_layers=1))
    save("teacher", tiny())
    (tmp_path / "text.txt").write_text(" ".join(f"w{i * i % 37}" for i in range(600)))

    def run(example, *arguments):
        common = "--model student --steps 8 --length 16 --rate 0.01"
        monkeypatch.setattr(sys, "argv", ["example", "text.txt", *common.split(), *arguments])
        example.main()
        return capfd.readouterr().out

    return run


def test_finetune(run):
    printed = run(finetune)
    losses = re.findall(r"held-out loss (\S+) to (\S+),", printed)
    assert len(losses) == 2 and all(float(after) < float(before) - 1 for before, after in losses)
    assert float(re.search(r"at most (\S+)\. Wrote", printed)[1]) < 1e-3
    assert imread("finetune.png").std() > 0


@pytest.mark.parametrize("divergence", distil.DIVERGENCES)
def test_distil(run, divergence):
    printed = run(distil, "--teacher", "teacher", "--divergence", divergence, "--save", "new")
    before, after = map(float, re.findall(r"from the teacher (\S+),", printed))
    assert after < 0.9 * before
    old, new = (AutoModelForCausalLM.from_pretrained(name) for name in ("student", "new"))
    assert not old.lm_head.weight.equal(new.lm_head.weight)


@pytest.mark.parametrize(
    ("example", "arguments", "message"),
    [
        (finetune, "--plot text.txt", "a new .png file"),
        (finetune, "--steps 0", "above 0"),
        (finetune, "--length 65", "2 to 64"),
        (distil, "--save student", "exists"),
        (distil, "--teacher foreign", "different tokens"),
        (distil, "--teacher scaled", "scale or softcap"),
    ],
)
def test_bad_arguments(run, capfd, example, arguments, message):
    save("foreign", tiny(), prefix="v")
    save("scaled", tiny("granite", logits_scaling=2.0))
    with pytest.raises(SystemExit):
        run(example, *arguments.split())
    assert message in capfd.readouterr().err
