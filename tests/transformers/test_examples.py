"""The examples from their command lines, on tiny local models."""

import json
import re
import sys

import pytest
from matplotlib.image import imread
from transformers import AutoModelForCausalLM

from examples import distil, finetune, pairs, preferences
from tests.transformers.models import tiny, tokenizer

pytestmark = pytest.mark.exhaustive


def save(folder, model, prefix="w"):
    tokenizer(prefix).save_pretrained(folder)
    model.save_pretrained(folder)


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    save("student", tiny(num_hidden_layers=1))
    save("teacher", tiny())
    (tmp_path / "text.txt").write_text(" ".join(f"w{i * i % 37}" for i in range(600)))
    rows = [dict(prompt=f"w{i} w9", chosen="w3 w4 " * i, rejected="w5 " * 4) for i in range(2, 14)]
    (tmp_path / "pairs.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    def run(example, *arguments):
        common = "--model student --steps 8 --length 16 --rate 0.01"
        data = "pairs.jsonl" if example is preferences else "text.txt"
        monkeypatch.setattr(sys, "argv", ["example", data, *common.split(), *arguments])
        example.main()
        return capfd.readouterr().out

    return run


def test_finetune(run):
    printed = run(finetune)
    losses = re.findall(r"held-out loss (\S+) to (\S+),", printed)
    assert len(losses) == 2 and all(float(after) < float(before) - 1 for before, after in losses)
    assert float(re.search(r"at most (\S+)\. Wrote", printed)[1]) < 1e-3
    assert imread("finetune.png").std() > 0


def test_preferences(run):
    printed = run(preferences, "--batch", "4")
    losses = re.findall(r"held-out loss (\S+) to (\S+),", printed)
    assert len(losses) == 2 and all(a == "0.6931" and float(b) < 0.3 for a, b in losses)
    assert float(re.search(r"at most (\S+)\. Wrote", printed)[1]) < 1e-3
    assert imread("preferences.png").std() > 0


def test_pairs_are_cut_and_padded():
    texts = [["w2 w3 w4 w5", "w6 w7 w8 w9", "w10"], ["w2", "w3", "w4 w5"]]
    ids, answer = pairs.encode(texts, tokenizer(), 5)
    assert ids.tolist() == [[4, 5, 6, 7, 8], [2, 3, 0, 0, 0], [4, 5, 10, 0, 0], [2, 4, 5, 0, 0]]
    assert answer.tolist() == [[0, 0, 1, 1, 1], [0, 1, 0, 0, 0], [0, 0, 1, 0, 0], [0, 1, 1, 0, 0]]


def test_the_built_in_pairs_differ_in_order_alone():
    found = pairs.read_pairs("")
    assert len(found) > 100
    assert all(a != b and sorted(a.split()) == sorted(b.split()) for _, a, b in found)


@pytest.mark.parametrize(
    "line", ["no", "[1]", '{"prompt": "a"}', '{"prompt": "a", "chosen": [], "rejected": "b"}']
)
def test_a_bad_pair_is_named(run, capfd, line):
    with open("pairs.jsonl", "a") as file:
        file.write(line)
    with pytest.raises(SystemExit):
        run(preferences)
    assert "line 13 of pairs.jsonl" in capfd.readouterr().err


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
