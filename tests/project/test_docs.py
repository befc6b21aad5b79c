"""The manual's links, repository paths and requirements are valid, and its examples run."""

import re
from functools import cache
from itertools import product
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCE_DIRECTORIES = (".ci", ".github", "docs", "metal", "scripts", "tests", "*_moe", "moe_core")

# A directory with a trailing slash, a CI script, or a source file. `{a,b}` lists alternatives.
REPOSITORY_PATH = re.compile(
    r"(?<![^\s`(])(?:\.ci/[\w-]+|[\w.{][\w.,{}/-]*(?:/|\.(?:py|sh|h|cpp|cuh|metal|toml|yml)))"
    r"(?![^\s`),])"
)
NON_REPOSITORY_NAMES = {"llama.cpp", "run.py"}


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


on_each_page = pytest.mark.parametrize("page", PAGES, ids=get_page_id)


def list_anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def list_links(page):
    """Returns the target file and the anchor of each relative link."""
    prose = re.sub(r"(`+)[^`]+\1", "", page.read_text())
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in links]


@on_each_page
def test_links_resolve(page):
    broken_links = [
        f"{target}#{anchor}"
        for target, anchor in list_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert broken_links == []


def test_every_page_is_linked_from_an_index():
    indexes = ROOT / "README.md", ROOT / "docs/internals/architecture.md"
    targets = {target for index in indexes for target, _ in list_links(index)}
    assert {page.resolve() for page in PAGES[1:]} - targets == set()


@cache
def list_path_suffixes():
    """Returns every suffix of every source path, since pages also use relative paths."""
    files = [ROOT / "pyproject.toml"]
    for directory in SOURCE_DIRECTORIES:
        files += (path for path in ROOT.glob(f"{directory}/**/*") if path.is_file())
    suffixes = set()
    for parts in (file.relative_to(ROOT).parts for file in files if file.suffix != ".pyc"):
        for start, end in product(range(len(parts)), range(len(parts) + 1)):
            suffixes.add("/".join(parts[start:end]) + "/" * (end < len(parts)))
    return suffixes


def list_named_paths(text):
    for pattern in REPOSITORY_PATH.findall(text):
        alternatives = (part.split(",") for part in re.split(r"[{}]", pattern))
        yield from map("".join, product(*alternatives))


def test_paths_are_found_in_code_spans_and_commands():
    text = "`ops/{a,b}.py`, `simd/` and `.ci/run`; python tests/c.py --flag; `mx.compile` in GB/s"
    assert list(list_named_paths(text)) == [
        "ops/a.py",
        "ops/b.py",
        "simd/",
        ".ci/run",
        "tests/c.py",
    ]


@on_each_page
def test_repository_paths_exist(page):
    assert (
        set(list_named_paths(page.read_text())) - NON_REPOSITORY_NAMES - list_path_suffixes()
        == set()
    )


def test_documented_requirements_match_pyproject():
    page = (ROOT / "docs/guide/installation.md").read_text()
    documented = set(re.findall(r"`([\w-]+[>=]=[^`]+)`", page))
    declared = set(re.findall(r'"([\w-]+[>=]=[^";]+)', (ROOT / "pyproject.toml").read_text()))
    assert documented
    assert documented - declared == set()


MARKS_BY_SUBSTRING = {
    '"cuda"': pytest.mark.gpu,
    "ibm-granite": pytest.mark.model,
    "import mlx": pytest.mark.mlx,
}


def list_complete_examples():
    """Yields the Python code blocks that begin with an import."""
    for page in PAGES:
        for code in re.findall(r"^```python\n(import .*?)^```", page.read_text(), re.M | re.S):
            marks = [mark for substring, mark in MARKS_BY_SUBSTRING.items() if substring in code]
            yield pytest.param(code, id=get_page_id(page), marks=marks)


@pytest.mark.parametrize("code", list(list_complete_examples()))
def test_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})
