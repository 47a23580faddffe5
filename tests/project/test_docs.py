"""The manual is true: its reference is current, its links lead somewhere, and its Python runs."""

import re
import runpy
from pathlib import Path

import pytest

from fastnorm._runtime import cache

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
API = "docs/api.md"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def code(page, language):
    return [block for kind, block in FENCED.findall(read(page)) if kind == language]


def links(page):
    return re.findall(r"\]\((?!\w+://)([^)\s]+)\)", FENCED.sub("", read(page)))


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", FENCED.sub("", read(page)), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


SNIPPETS = {f"{page}-{number}": block for page in PAGES for number, block in enumerate(code(page, "python"), 1)}


def test_api_reference_is_current():
    render = runpy.run_path(str(ROOT / "docs/make_api.py"))["render"]
    assert read(API) == render(), "run `python docs/make_api.py`"


@pytest.mark.parametrize(
    "page", [*PAGES, "benchmarks/README.md", *(str(p.relative_to(ROOT)) for p in sorted(ROOT.glob("src/**/*.md")))]
)
def test_relative_links_resolve(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchors(target).count(anchor) == 1, link


def test_manual_is_short():
    texts = (re.sub(r"(?s)<!-- (\S+):start -->.*?<!-- \1:end -->", "", read(page)) for page in PAGES if page != API)
    assert sum(len(text.split()) for text in texts) <= 12_000


def test_readme_lists_every_page():
    assert set(PAGES[1:]) <= set(links("README.md"))


@pytest.mark.skipif(not (ROOT / ".ci").exists(), reason="the sdist has no CI script")
def test_readme_has_the_test_command_that_ci_runs():
    (command,) = (block for block in code("README.md", "sh") if "pytest" in block)
    assert command in read(".ci/run")


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet_runs(name, tmp_path, monkeypatch):
    for extra in re.findall(r"^import fastnorm\.(torch|onnx)\b", SNIPPETS[name], re.MULTILINE):
        pytest.importorskip(extra)
    if "fastnorm._" in SNIPPETS[name]:
        monkeypatch.setattr(cache, "save", lambda *_: None)  # the cache would not notice an edit of the page's kernel
    monkeypatch.chdir(tmp_path)
    if '"model.onnx"' in SNIPPETS[name]:
        runpy.run_path(str(ROOT / "tests/project/write_model.py"), run_name="__main__")
    exec(compile(SNIPPETS[name], name, "exec"), {"__name__": "snippet"})
