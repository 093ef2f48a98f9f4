"""The package as it is installed elsewhere, and its manual."""

import ast
import json
import re
from pathlib import Path

import pytest
from helpers import ROOT, flags, python

from hidekit.runs.config import KEYS
from hidekit.study import Study

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = [
    "core",
    "data",
    "backbone",
    "methods",
    "runs",
    "probes",
    "figures",
    "study",
    "widgets",
    "cli",
]


def test_an_installed_copy_has_the_notebooks_and_records_and_runs_anywhere(tiny, trained, tmp_path):
    options = "--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path / "site"
    installed = python("-m", "pip", "install", *options, ROOT)
    assert installed.returncode == 0, installed.stderr
    env = {"PYTHONPATH": str(tmp_path / "site")}
    result = python("-m", "hidekit", "run", "--json", *flags(tiny), env=env)
    assert json.loads(result.stdout)["faa"] == trained.faa
    script = """
import hidekit.cli.launch
print(hidekit.__file__, len(list(hidekit.cli.launch.copy_notebooks().iterdir())), sep="\\n")
print(hidekit.study.Study("laptop").show("table-a5").markdown(), end="")
"""
    result = python("-c", script, env=env)
    file, notebooks, table = result.stdout.split("\n", 2)
    assert Path(file).is_relative_to(tmp_path / "site")
    assert int(notebooks) == len(list(ROOT.glob("notebooks/*.ipynb")))
    assert table == (ROOT / "figures" / "table-a5-laptop.md").read_text()


def imported_by(file):
    """The folders of hidekit that a module imports as it loads."""
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield from re.findall(r"^hidekit\.(\w+)", start + alias.name)


def test_imports_never_go_back():
    files = list((ROOT / "hidekit").glob("*/**/*.py"))
    layers = [file.relative_to(ROOT).parts[1] for file in files]
    assert set(layers) == set(LAYERS)
    assert "methods" in imported_by(ROOT / "hidekit" / "runs" / "engine.py")
    for file, layer in zip(files, layers, strict=True):
        assert not set(imported_by(file)) & set(LAYERS[LAYERS.index(layer) + 1 :]), file


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_setting_and_figure_is_documented():
    for page, names in (("settings.md", KEYS), ("export.md", Study.names)):
        text = (ROOT / "docs" / page).read_text()
        assert [name for name in names if f"`{name}`" not in text] == []
