import os
import runpy
from unittest.mock import patch

import nbformat
import pytest
from helpers import ROOT, write_data

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SCRIPT = runpy.run_path(ROOT / "notebooks" / "execute.py")
every_notebook = pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
SMALLER = """
from hidekit import HiDe
from hidekit.methods import presets
from hidekit.methods import trainer

presets.SCALES["demo"] |= {"train_per_class": 6, "test_per_class": 6}
presets.INPUTS["scale=demo backbone=dinov2-small"]["image_size"] = 28
trainer.RECIPES["small scale=demo"]["epochs"] = 1
HiDe.recipes["small scale=demo|overnight"]["align_steps"] = 50
"""
OFFLINE = """
import contextvars
from hidekit.core import downloads
from hidekit.figures import saving

downloads._allowed = contextvars.ContextVar("downloads", default=False)
# test_study.py renders the shipped records' figures for export.
saving._render = lambda *_: dict.fromkeys((".pdf", ".svg", ".png"), b"")
"""


def outputs(file):
    cells = [cell for cell in nbformat.read(file, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    return [output for cell in cells for output in cell.outputs]


def errors(file):
    return [output for output in outputs(file) if output.output_type == "error"]


def assert_reads_well(file, scale):
    assert [error.evalue for error in errors(file)] == []
    shown = [output.get("data", {}) for output in outputs(file)]
    assert any("image/png" in data for data in shown)
    assert any("| Verdict |" in data.get("text/markdown", "") for data in shown)
    assert not any("widget" in kind for data in shown for kind in data)
    assert f"-{scale}" in outputs(file)[-1].text, "it must close by saying what it exported"
    assert [output.text for output in outputs(file) if output.get("name") == "stderr"] == []


def execute(files, folder, scale, startup, edit=("", ""), **env):
    """The notebooks one after another, in one kernel."""
    first, *rest = (nbformat.reads(file.read_text().replace(*edit), 4) for file in files)
    first.cells += [cell for notebook in rest for cell in notebook.cells]
    first.cells.insert(0, nbformat.v4.new_code_cell(startup))
    for number, cell in enumerate(first.cells):
        cell.id = f"cell-{number}"
    (folder / "notebooks").mkdir(exist_ok=True)
    nbformat.write(first, copy := folder / "notebooks" / files[0].name)
    with patch.dict(os.environ, env, IPYTHONDIR=str(folder / "ipython"), HIDEKIT_SCALE=scale):
        SCRIPT["execute"](copy)
    return copy


@every_notebook
def test_a_committed_notebook_has_the_studys_definitions_and_was_executed(file):
    assert not [cell.metadata for cell in nbformat.read(file, 4).cells if SCRIPT["outdated"](cell)]
    assert_reads_well(file, "laptop")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("workspace")


@pytest.mark.slow
@pytest.mark.parametrize("file", NOTEBOOKS[:-1], ids=lambda file: file.stem)
def test_a_notebook_runs_on_a_smaller_demo(dinov2, workspace, file):
    assert_reads_well(copy := execute([file], workspace, "demo", SMALLER), "demo")
    assert str(workspace) not in copy.read_text()
    assert list(workspace.glob("figures/*-demo*.pdf"))


@pytest.mark.slow
def test_one_path_gives_that_folders_result_and_is_only_read(dinov2, tmp_path):
    home, line = (
        {"HOME": str(tmp_path), "HF_HUB_CACHE": str(dinov2.file.parents[3])},
        r"PHOTOS = \"digits\"",
    )
    before = sorted(write_data(tmp_path / "photos", ["ant", "bee", "cat"], 4, 4).rglob("*"))
    copy = execute(NOTEBOOKS[-1:], tmp_path, "demo", SMALLER, (line, "PHOTOS = '~/photos'"), **home)
    assert_reads_well(copy, "demo")
    assert "<td>bee</td>" in copy.read_text()
    assert sorted((tmp_path / "photos").rglob("*")) == before
    copy = execute(NOTEBOOKS[-1:], tmp_path, "demo", SMALLER, (line, "PHOTOS = '~/fotos'"), **home)
    assert ["fotos" in error.evalue for error in errors(copy)] == [True] * 4
    assert not [path for path in tmp_path.rglob("*") if path.name in ("fotos", "~")]


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["laptop", "overnight"])
def test_without_a_network_the_notebooks_run_to_their_end(tmp_path, scale):
    copy = execute(NOTEBOOKS, tmp_path, scale, OFFLINE, HF_HUB_CACHE=str(tmp_path))
    assert {len(error.traceback) for error in errors(copy)} == {1}
    assert {error.ename for error in errors(copy)} <= {"Absent", "Needed", "HidekitError"}
    if scale == "laptop":  # Two widgets, and the user's own method and images.
        assert len(errors(copy)) == 2 + 4 + 4
        assert all("has not been downloaded" in error.evalue for error in errors(copy))
        assert "made here" not in str(outputs(copy))
