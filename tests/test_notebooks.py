import shutil

import nbformat
import pytest
from helpers import ROOT, python

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
every_notebook = pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
SMALLER = """
from hidekit.config import SCALES
from hidekit.study import experiment

experiment._AUDITED = 10
SCALES["demo"] |= {"train_per_class": 8, "test_per_class": 8, "epochs": 1, "align_steps": 50}
SCALES["demo"]["image_size"] = 28
"""


def outputs(file):
    cells = [cell for cell in nbformat.read(file, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    return [output for cell in cells for output in cell.outputs]


def assert_reads_well(file, scale):
    shown = [output.get("data", {}) for output in outputs(file)]
    assert any("image/png" in data for data in shown)
    assert not any("widget" in kind for data in shown for kind in data)
    assert f"{scale} scale" in shown[-1]["text/markdown"], "it must close with its findings"
    assert not [output for output in outputs(file) if output.get("name") == "stderr"]


@every_notebook
def test_a_committed_notebook_was_executed_at_laptop_scale(file):
    assert_reads_well(file, "laptop")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    shutil.copytree(ROOT / "notebooks", folder / "notebooks")
    startup = folder / "ipython" / "profile_default" / "startup"
    startup.mkdir(parents=True)
    (startup / "smaller.py").write_text(SMALLER)
    return folder


@pytest.mark.slow
@every_notebook
def test_a_notebook_runs_on_a_smaller_demo(dinov2, workspace, file):
    ipython = {"IPYTHONDIR": str(workspace / "ipython")}
    copy = workspace / "notebooks" / file.name
    result = python(copy.with_name("execute.py"), "--scale", "demo", copy, env=ipython)
    assert result.returncode == 0, result.stderr
    assert_reads_well(copy, "demo")
    assert str(workspace) not in copy.read_text()
    if file is NOTEBOOKS[0]:
        assert (workspace / "figures" / "accuracy-demo.pdf").is_file()
