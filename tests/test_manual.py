"""The manual's examples, on the tiny data and backbone."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pandas as pd
import pytest
import typer
from helpers import ROOT, write_class
from typer.testing import CliRunner

import hidekit
from hidekit.cli import commands as cli
from hidekit.runs import config
from hidekit.runs.measuring import measure

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in PAGES if re.search("```(python|sh)", page.read_text())]
TOO_LONG = {"lab", "figures", "reproduce", "overnight", "paper"}  # These are only parsed.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, tiny, trained, tmp_path, monkeypatch):
    small = {key: value for key, value in tiny.items() if key != "scale"}
    small |= {"train_per_class": 40, "test_per_class": 20}
    if page.name == "results.md":  # It reads shipped records.
        small = {}
    resolve = config.resolve
    monkeypatch.setattr(config, "resolve", lambda given, **more: resolve(small | given, **more))
    shutil.copytree(trained.folder, tmp_path / "runs" / trained.folder.name)
    shutil.copytree(tiny["data"], tmp_path / "photos")
    write_class(tmp_path / "more-photos" / "new", pattern=30, count=10)
    shutil.copy(ROOT / "examples" / "mine.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    tracker = nullcontext(SimpleNamespace(log=json.dumps))
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda project: tracker))
    monkeypatch.setattr("hidekit.probes.resources", measure_here)
    sys.modules.pop("mine", None)
    names, examples = {"hidekit": hidekit, "run": hidekit.load(*tmp_path.glob("runs/*"))}, 0
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.S):
        examples += 1
        if language == "python":
            exec(block, names)
        for line in re.findall(r"^hidekit .*", block.replace("\\\n", ""), re.M):
            line = line.replace("RUN_DIR", str(tmp_path / "runs" / trained.folder.name))
            _, name, *words = shlex.split(line, comments=True)
            if TOO_LONG & {name, *words}:
                typer.main.get_command(cli.app).commands[name].make_context(name, words)
            else:
                result = CliRunner().invoke(cli.app, [name, *words], catch_exceptions=False)
                assert result.exit_code == 0, result.output
    assert examples
    if page.name == "paper.md":
        compile_paper(
            re.search(r"```latex\n(.*?)```", page.read_text(), re.S)[1], tmp_path / "paper"
        )


def measure_here(run):
    """A new process takes seconds to start. test_reporting.py covers that part."""
    return pd.Series(measure(run.config.method_class, run.config), dtype=object)


def compile_paper(source, folder):
    if not shutil.which("pdflatex"):
        pytest.skip("The page ran, but pdflatex is absent.")
    (folder / "main.tex").write_text(source)
    latex = ["pdflatex", "-interaction=nonstopmode", "main"]
    for command in (latex, ["bibtex", "main"], latex, latex):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
    assert "undefined" not in done.stdout and "Overfull" not in done.stdout


def test_the_manual_and_the_notebook_show_the_examples_classes():
    _, merged, replay = (ROOT / "examples" / "mine.py").read_text().strip().split("\n\n\n")
    page = (ROOT / "docs" / "own-method.md").read_text()
    assert merged in page and replay in page
    cells = json.loads((ROOT / "notebooks" / "07-own-method.ipynb").read_text())["cells"]
    assert any(merged in "".join(cell["source"]) for cell in cells)
