"""The docs' code runs, and their links lead somewhere."""

import re

import pytest

from tests.processes import ROOT, run
from tools import reference

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(
        re.findall(r"(?ms)(?<!<!-- not run -->\n)^```python\n(.*?)^```", page.read_text())
    )


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    if page.stem == "paddle":
        pytest.importorskip("paddle")
    (tmp_path / "page.py").write_text(code_of(page))
    run("import os, runpy, sys; os.chdir(sys.argv[1]); runpy.run_path('page.py')", tmp_path)


def test_every_page_is_in_the_contents():
    listed = re.findall(r"(?:root|file): (.*)", (ROOT / "docs" / "contents.yml").read_text())
    pages = [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("docs/api/*")]
    assert sorted(listed) == sorted(p.relative_to(ROOT).with_suffix("").as_posix() for p in pages)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("stem", reference.PAGES)
def test_the_reference_has_the_docstrings_of_today(stem):
    """`make docs` writes it again."""
    pytest.importorskip(reference.PAGES[stem][0])
    assert (reference.FOLDER / f"{stem}.md").read_text("utf-8") == reference.page(stem)
