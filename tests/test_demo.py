import re

import pytest

from tests.processes import run, start

MODULE = "import runpy; runpy.run_module('examples.{}', run_name='__main__')"


def figures(printed, name):
    return [float(figure) for figure in re.findall(rf"{name} ([\d.]+)", printed)]


def test_digits_are_learnt_on_both_libraries():
    accuracies = figures(run(MODULE.format("digits"), "--steps", 60), "accuracy")
    assert len(accuracies) == 6 and min(accuracies) > 88


def test_the_word_model_learns_a_users_text(tmp_path):
    text = tmp_path / "a text.txt"
    text.write_bytes(("le café est très chaud ce matin\r\n" * 400).encode("utf-8-sig"))
    printed = run(MODULE.format("language_model"), text, "--steps", 30)
    alone, *learnt = figures(printed, "perplexity")
    assert "2,800 words, 8 classes" in printed
    assert alone == pytest.approx(7, abs=0.1) and len(learnt) == 4 and max(learnt) < 1.2


@pytest.mark.parametrize(("content", "cause"), [(b"too short", "at least"), (b"\xff", "as UTF-8")])
def test_a_bad_text_is_refused(content, cause, tmp_path):
    (tmp_path / "text").write_bytes(content)
    process = start(MODULE.format("language_model"), tmp_path / "text")
    assert cause in process.communicate()[1] and process.returncode == 2
