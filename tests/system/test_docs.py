"""Every Python block in the README and the manual runs, and the API reference is current."""

import re
import runpy
import shutil

import pytest
import torch

import rnncells
from helpers.paths import ROOT
from helpers.saved import SAVED

PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```(?:python|py)\n(.*?)^\1```", re.M | re.S)
NEEDS_GPU = re.compile(r'"cuda"|\.cuda\(')


def blocks(page):
    """Each block's code, padded so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    for found in BLOCK.finditer(text):
        code = re.sub(f"^{found[1]}", "", found[2], flags=re.M)
        yield "\n" * text.count("\n", 0, found.start(2)) + code


def old_models():
    """The files that a reader of weights.md brings along."""
    shutil.copytree(SAVED / "keras3", ".", dirs_exist_ok=True)
    return {}


def layer_on_a_card():
    """What gpu.md takes for granted."""
    if not torch.cuda.is_available():
        return {}
    layer, x = rnncells.LSTM(8, 16).cuda(), torch.randn(5, 2, 8).cuda()
    return {"rnncells": rnncells, "layer": layer, "x": x, "lengths": [5, 2]}


GIVEN = {"weights.md": old_models, "gpu.md": layer_on_a_card}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [p for p in PAGES if any(blocks(p))], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # torch.compile looks for a function's globals in the module that its __name__ gives.
    monkeypatch.setattr("__main__.torch", torch, raising=False)
    torch.compiler.reset()
    namespace = {"__name__": "__main__", **GIVEN.get(page.name, dict)()}
    skipped = 0
    for code in blocks(page):
        compiled = compile(code, page, "exec")
        if NEEDS_GPU.search(code) and not torch.cuda.is_available():
            skipped += 1
        else:
            exec(compiled, namespace)
    if skipped:
        pytest.skip(f"{skipped} of the blocks need a GPU; the others ran")


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text)
    assert links
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    is_current = script["PAGE"].read_text(encoding="utf-8") == script["render"]()
    assert is_current, "run: python docs/make_reference.py"
