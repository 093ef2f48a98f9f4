import os
import re
import runpy
from unittest.mock import patch

import nbformat
import pytest
from helpers import ROOT, write_data

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SCRIPT = runpy.run_path(ROOT / "notebooks" / "execute.py")
every_notebook = pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
READING = NOTEBOOKS[1:6]  # These open on shipped records.
SMALLER = """
from hidekit.runs import config as _config

def _smaller(given, *rest, _usual=_config.resolve, **named):
    small = {"train_per_class": 6, "test_per_class": 6, "image_size": 28, "epochs": 1}
    return _usual(small | {"align_steps": 50} | given, *rest, **named)

_config.resolve = _smaller
"""
# Whatever would train or reach a network fails, and says so in a file even if it is caught.
OFFLINE = """
import socket as _socket
from hidekit.figures import saving as _saving
from hidekit.runs.engine import Job as _Job

def _refuse(*arguments, **_):
    with open("../attempts", "a") as file:
        print(arguments, file=file)
    raise OSError("There is no network.")

_Job.finish = _socket.getaddrinfo = _refuse
# test_study.py renders the shipped records' figures for export.
_saving._render = lambda *_: dict.fromkeys((".pdf", ".svg", ".png"), b"")
"""


def outputs(file):
    cells = [cell for cell in nbformat.read(file, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    return [output for cell in cells for output in cell.outputs]


def errors(file):
    return [output for output in outputs(file) if output.output_type == "error"]


def assert_reads_well(file, scale=""):
    assert [error.evalue for error in errors(file)] == []
    shown = [output.get("data", {}) for output in outputs(file)]
    assert any("image/png" in data for data in shown)
    assert any("| Verdict" in data.get("text/markdown", "") for data in shown)
    assert not any("widget" in kind for data in shown for kind in data)
    assert any(re.search(f"-{scale}", each.get("text", "")) for each in outputs(file)), "no export"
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
        if not scale:
            del os.environ["HIDEKIT_SCALE"]
        SCRIPT["execute"](copy)
    return copy


@every_notebook
def test_a_committed_notebook_has_the_studys_definitions_and_was_executed(file):
    assert not [cell.metadata for cell in nbformat.read(file, 4).cells if SCRIPT["outdated"](cell)]
    assert_reads_well(file, "(laptop|overnight)" if file in READING else "")
    assert "made here" not in str(outputs(file))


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
    (predictions,) = tmp_path.glob("figures/my-predictions-*.csv")
    assert "bee/03.png" in predictions.read_text()
    assert sorted((tmp_path / "photos").rglob("*")) == before
    copy = execute(NOTEBOOKS[-1:], tmp_path, "demo", SMALLER, (line, "PHOTOS = '~/fotos'"), **home)
    assert ["fotos" in error.evalue for error in errors(copy)] == [True] * 4
    assert not [path for path in tmp_path.rglob("*") if path.name in ("fotos", "~")]


@pytest.mark.slow
def test_with_no_data_weights_or_network_the_papers_notebooks_read_shipped_records(tmp_path):
    copy = execute(READING, tmp_path, "", OFFLINE, HF_HUB_CACHE=str(tmp_path / "weights"))
    assert_reads_well(copy, "overnight")
    assert not (tmp_path / "attempts").exists(), (tmp_path / "attempts").read_text()
    assert not list(tmp_path.glob("runs/*/*"))
    summaries = [cell for cell in nbformat.read(copy, 4).cells if cell.source == "study.summary()"]
    assert len(summaries) == len(READING)
    assert all("- " in cell.outputs[0].data["text/markdown"] for cell in summaries)


@pytest.mark.slow
def test_with_no_record_at_all_they_give_the_cost_and_the_call_and_no_error(tmp_path):
    edit = "Study(SCALE)", "Study(SCALE, fresh=True)"
    copy = execute(READING, tmp_path, "laptop", OFFLINE, edit, HF_HUB_CACHE=str(tmp_path))
    assert [error.evalue for error in errors(copy)] == []
    assert not (tmp_path / "attempts").exists()
    for cell in nbformat.read(copy, 4).cells:
        if name := cell.metadata.get("figure"):
            sentence = cell.outputs[-1].data["text/markdown"]
            assert f'study.reproduce("{name}") makes' in sentence
