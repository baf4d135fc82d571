"""The README and the manual: their code runs and prints what it says, and their links lead on."""

import dataclasses
import inspect
import re
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

import jaxem

matplotlib.use("Agg")

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ANY_BLOCK = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
STATED_OUTPUT = re.compile(r"\s*print\(.*\)  # (.*)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_the_code_runs_and_prints_what_its_comments_say(page, tmp_path, monkeypatch):
    """Blocks share a namespace. In `print(x)  # text`, a closing " ..." stands for the rest."""
    text = page.read_text(encoding="utf-8")
    lines = text.splitlines()

    def checked_print(*values):
        number = inspect.currentframe().f_back.f_lineno
        printed = " ".join(map(str, values))
        if stated := STATED_OUTPUT.fullmatch(lines[number - 1]):
            if stated[1].endswith(" ..."):
                printed = printed[: len(stated[1]) - 4] + " ..."
            assert printed == stated[1], f"{page.name}, line {number}"

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COORDINATOR", raising=False)  # the cluster example stays on one process
    namespace = {"__name__": "__main__", "print": checked_print}
    try:
        for block in PYTHON_BLOCK.finditer(text):
            lines_before = "\n" * text.count("\n", 0, block.start(1))
            exec(compile(lines_before + block[1], str(page), "exec"), namespace)
    finally:
        plt.close("all")


def prose(page):
    return ANY_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def members(cls):
    names = [*vars(cls), *(field.name for field in dataclasses.fields(cls))]
    return {name for name in names if not name.startswith("_")}


def test_every_public_name_is_in_the_manual():
    def mentioned(*pages):
        return {name for page in pages for name in re.findall(r"`(\w+)[`(]", prose(page))}

    internal = {"options", "of"}
    core = {*jaxem.__all__, *members(jaxem.EM), *members(jaxem.Fit)} - internal
    assert core <= mentioned(ROOT / "docs" / "api.md")
    assert {*jaxem.models.__all__, *jaxem.plot.__all__} <= mentioned(*PAGES)
