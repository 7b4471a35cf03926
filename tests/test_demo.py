import re

import pytest

from examples.language_model import split
from examples.retrieval import read_pairs
from tests.processes import run, start

MODULE = "import runpy; runpy.run_module('examples.{}', run_name='__main__')"


def figures(printed, name):
    return [float(figure) for figure in re.findall(rf"{name} ([\d.]+)", printed)]


def test_digits_are_learnt_on_both_libraries():
    accuracies = figures(run(MODULE.format("digits"), "--steps", 60), "accuracy")
    assert len(accuracies) == 6 and min(accuracies) > 88


@pytest.mark.exhaustive
def test_the_word_model_learns_a_users_text(tmp_path):
    text = tmp_path / "a text.txt"
    text.write_bytes(("le café est très chaud ce matin\r\n" * 400).encode("utf-8-sig"))
    printed = run(MODULE.format("language_model"), text, "--steps", 30)
    alone, *learnt = figures(printed, "perplexity")
    assert "2,800 words, 8 classes" in printed
    assert alone == pytest.approx(7, abs=0.1) and len(learnt) == 4 and max(learnt) < 1.2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Re\u0301sume\u0301, r\u00e9sum\u00e9", ["r\u00e9sum\u00e9", ",", "r\u00e9sum\u00e9"]),
        ("मैं हिन्दी बोलता हूँ।", ["मैं", "हिन्दी", "बोलता", "हूँ", "।"]),
        ("می\u200cروم İz", ["می\u200cروم", "i\u0307z"]),
        ("我用gpu。👍🏽 ที่นี่", ["我", "用", "gpu", "。", "👍🏽", "ที่", "นี่"]),
    ],
    ids=["accents", "Hindi", "joiners", "no spaces"],
)
def test_a_word_keeps_its_marks(text, words):
    assert split(text) == words


@pytest.mark.parametrize(("content", "cause"), [(b"too short", "at least"), (b"\xff", "as UTF-8")])
def test_a_bad_text_is_refused(content, cause, tmp_path):
    (tmp_path / "text").write_bytes(content)
    process = start(MODULE.format("language_model"), tmp_path / "text")
    assert cause in process.communicate()[1] and process.returncode == 2


PAIRS = [("why?", 'a "b"\tc'), ("", "two\nlines"), ('5" disk', "café")]
TSV = 'why?\t"a ""b""\tc"\r\n\t"two\nlines"\r\n\t\r\n\r\n5" disk\tcafé\t\r\n'


@pytest.mark.parametrize(
    ("top", "header", "extra"),
    [
        ("", None, []),
        ('"Query"\tDocument\r\n', None, []),
        ("Frage\tAntwort\n", True, []),
        ("query\ttext\n", False, [("query", "text")]),
    ],
)
def test_pairs_as_a_spreadsheet_saves_them(top, header, extra, tmp_path):
    (tmp_path / "pairs.tsv").write_bytes((top + TSV).encode("utf-8-sig"))
    assert read_pairs(tmp_path / "pairs.tsv", header) == extra + PAIRS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a\tb\nc,d\n", "line 2 .* a tab"),
        ("1\ta\tb\n", "line 1 .* a tab"),
        ('a\t"b\nc"\nd\t"e\nf\tg\n', "line 3 .* quote"),
        ('"a" b\tc\n', "line 1 .* quote"),
        ("document\tquery\na\tb\n", "documents first"),
    ],
)
def test_bad_pairs_are_refused(text, cause, tmp_path):
    (tmp_path / "pairs.tsv").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_pairs(tmp_path / "pairs.tsv")
