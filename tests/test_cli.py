import json
import sys
from pathlib import Path

import pytest
from helpers import flags, python

from hidekit.cli import commands as cli
from hidekit.cli import launch


@pytest.fixture
def hidekit(monkeypatch, capsys):
    """Runs the command line in this process, and returns its status, output and errors."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["hidekit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code or 0, *capsys.readouterr()

    return call


def test_run_prints_a_summary_and_saves_a_figure(hidekit, tiny, trained, tmp_path):
    status, out, _ = hidekit("run", *flags(tiny), "--out", "elsewhere")
    assert status == 0
    assert f"{trained.faa:.2f}%" in out
    assert "72 training (no limit per class)" in out
    assert (tmp_path / "elsewhere" / trained.folder.name / "accuracy.png").stat().st_size > 10_000


def test_json_is_all_of_standard_output_and_training_needs_no_plotting_library(tiny, trained):
    blocked = "dict.fromkeys(['matplotlib', 'ipywidgets', 'umap'])"
    script = f"import sys; sys.modules |= {blocked}; from hidekit.cli.commands import main; main()"
    result = python("-c", script, "run", "--json", *flags(tiny))
    record = json.loads(result.stdout)
    assert "No figure was drawn" in result.stderr
    for key in ("faa", "caa", "ffm", "accuracy", "classes"):
        assert record[key] == trained.record[key]
    assert (record["n_train"], record["n_test"]) == (72, 72)
    assert (Path(record["run_dir"]) / "record.json").is_file()


def test_predict_labels_files_and_folders(hidekit, trained, tiny):
    folder = Path(tiny["data"]) / "test"
    arguments = "predict", trained.folder, folder, folder / "plain" / "00.png", "--batch-size", 5
    *rows, last = json.loads(hidekit(*arguments, "--json")[1])
    assert set(last) == {"path", "label", "task", "confidence"}
    right = [row["label"] == Path(row["path"]).parent.name for row in rows]
    assert 100 * sum(right) / 72 == pytest.approx(trained.faa)
    assert {row["task"] for row in rows} == {1, 2, 3}
    assert len(hidekit(*arguments)[1].splitlines()) == 74


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --scale labtop", "demo, laptop, overnight, paper"),
        ("run --method hid", "hide, naive, hide+, l2p"),
        ("run --data cifar", "digits, cifar100"),
        ("run --backbone dino", "dinov2-small, sup-21k"),
        ("run --set epoch=2", "epochs, batch_size"),
        ("run --set out=here", "epochs, batch_size"),
        ("run --set precision=half", "auto, bf16, fp16, fp32"),
        ("run --set flip=maybe", "true or false"),
        ("run --set epochs=two", "whole number"),
        ("run --set epochs=0", "above 0"),
        ("run --set lr=nan", "a finite number"),
        ("run --set epochs", "KEY=VALUE"),
        ("run --seed 1 --set seed=2", "given twice"),
        ("run --tasks 11", "set tasks to 10 or fewer"),
        ("run --scal demo", "--scale, --method"),
        ("runn", "run, learn, runs, sweep, predict"),
        ("predict nowhere image.png", "not a run's folder"),
        ("predict nowhere image.png --batch-size many", "--batch-size"),
        ("reproduce table9", "table3, table3-gains"),
        ("reproduce --venue nips", "neurips, iclr"),
        ("figures --scale paper", "hidekit reproduce --scale paper"),
        ("lab --scale big", "demo, laptop, overnight, paper"),
    ],
)
def test_a_mistake_gets_one_line_with_the_choices(hidekit, arguments, message):
    status, out, err = hidekit(*arguments.split())
    assert status != 0
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


def test_predict_names_a_bad_image(hidekit, trained, tmp_path):
    (tmp_path / "bad.png").write_text("text")
    assert "bad.png is not a readable image" in hidekit("predict", trained.folder, "bad.png")[2]
    assert "gone.png does not exist" in hidekit("predict", trained.folder, "gone.png")[2]


def test_reproduce_runs_what_a_dry_run_lists(hidekit, tiny, tmp_path):
    listed = hidekit("reproduce", "table3", "--dry-run", *flags(tiny))[1]
    assert (listed.count("(training)"), listed.count("(readout)")) == (3, 3)
    assert "6 missing: about" in listed
    assert not list(tmp_path.iterdir())
    assert hidekit("reproduce", "table3", *flags(tiny))[0] == 0
    assert len(list(tmp_path.glob("runs/*/record.json"))) == 6
    assert len(list(tmp_path.glob("figures/table3-*.tex"))) == 2  # With its findings.
    assert "Nothing is missing" in hidekit("reproduce", "table3", "--dry-run", *flags(tiny))[1]


def test_the_lab_copies_notebooks_but_never_overwrites_one():
    first, second, *_ = sorted(launch.copy_notebooks().iterdir())
    first.write_text("my work")
    second.unlink()
    launch.copy_notebooks()
    assert first.read_text() == "my work"
    assert json.loads(second.read_bytes())["cells"]
