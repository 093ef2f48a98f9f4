"""The manual's examples, on the tiny data and backbone."""

import re
import shlex
import shutil

import pytest
import typer
from helpers import ROOT, write_class
from typer.testing import CliRunner

import hidekit
from hidekit.cli import commands as cli
from hidekit.runs import config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in PAGES if re.search("```(python|sh)", page.read_text())]
TOO_LONG = {"lab", "figures", "reproduce", "overnight", "paper"}  # These are only parsed.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, tiny, trained, tmp_path, monkeypatch):
    small = {key: value for key, value in tiny.items() if key != "scale"}
    small |= {"train_per_class": 40, "test_per_class": 20}
    resolve = config.resolve
    monkeypatch.setattr(config, "resolve", lambda given, **more: resolve(small | given, **more))
    shutil.copytree(trained.folder, tmp_path / "runs" / trained.folder.name)
    shutil.copytree(tiny["data"], tmp_path / "photos")
    write_class(tmp_path / "more-photos" / "new", pattern=30, count=10)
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
