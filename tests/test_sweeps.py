import os
import shutil
import signal
import time
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pandas as pd
import pytest
import slurm
import submitit
from helpers import flags, python, write_class
from test_own_method import define

import hidekit
from hidekit import HidekitError
from hidekit.runs import store, workers
from hidekit.runs.config import configure
from hidekit.study import Study

needs_slurm = pytest.mark.skipif(
    not all(map(shutil.which, slurm.PROGRAMS)) or os.geteuid() != 0,
    reason="needs root, and Debian's slurmctld, slurmd, slurm-client and munge",
)


@pytest.fixture
def two_gpus(monkeypatch):
    """Workers are real processes. They compute on the CPU, as `tiny` says."""
    monkeypatch.setattr(workers, "local_gpus", lambda: ["3", "5"])


def test_a_grid_gives_a_row_for_each_run_and_trains_each_prompt_once(tiny, trained, monkeypatch):
    learned, learn = [], hidekit.HiDe.wtp
    monkeypatch.setattr(hidekit.HiDe, "wtp", lambda *given: learned.append(1) or learn(*given))
    grid = {"head": ["tap", "trained"], "seed": range(2)}
    table = hidekit.sweep(**tiny, **grid)
    assert table[["head", "seed"]].to_numpy().tolist() == [
        [head, seed] for head in grid["head"] for seed in grid["seed"]
    ]
    assert table["faa"][0] == trained.faa
    assert [hidekit.load(folder).faa for folder in table["run_dir"]] == table["faa"].tolist()
    assert table["error"].isna().all()
    pd.testing.assert_frame_equal(hidekit.sweep(**tiny, **grid), table)
    assert len(learned) == 2 * tiny["tasks"]


def test_one_failure_does_not_stop_the_rest(tiny, monkeypatch):
    monkeypatch.setattr(hidekit.HiDe, "wtp", lambda *_: 1 / 0)
    grid = {"method": ["sprompt", "hide", "ncm"], "tasks": [7, 3], "head": "tap"}
    table = hidekit.sweep(**tiny | grid).set_index(["method", "tasks"])
    assert "keeps no class statistics" in table["error"]["sprompt", 3]
    assert "7 tasks need at least 7 classes" in table["error"]["ncm", 7]
    assert table["error"]["hide", 3] == "ZeroDivisionError: division by zero"
    assert table["faa"].notna().tolist() == [False] * 5 + [True]
    with pytest.raises(HidekitError, match="1 of 4 runs failed: ZeroDivisionError"):
        Study(**tiny).reproduce("baselines")
    assert len(Study(**tiny).plan("baselines")) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": ["ncm", "hyde"]}, "Unknown method 'hyde'"),
        ({"epoch": [1, 2]}, "Unknown setting 'epoch'"),
        ({"seed": []}, "seed has no values"),
        ({"on": "cloud"}, "choose from: here, gpus, slurm"),
        ({"slurm": {"time": 5}}, "need on=slurm"),
        ({"on": "slurm", "slurm": {"time": "1:00:00"}}, "number of minutes"),
        ({"on": "slurm", "slurm": {"partitoin": "gpu"}}, "Slurm took no jobs"),
        ({"on": "gpus"}, "no CUDA GPU"),
    ],
)
def test_a_mistake_stops_a_sweep_before_any_run(tiny, tmp_path, monkeypatch, change, message):
    monkeypatch.setattr(workers, "local_gpus", list)
    with pytest.raises(HidekitError, match=message):
        hidekit.sweep(**tiny | change)
    assert not list(tmp_path.glob("runs/*/model.*"))


def test_the_command_prints_and_saves_the_table_and_reports_failures(tiny, tmp_path):
    options = "--method", "ncm, lda", "--csv", "new/all.csv", *flags(tiny | {"tasks": "3,7"})
    result = python("-m", "hidekit", "sweep", *options)
    assert result.returncode == 1
    assert "2 of 4 runs failed: 7 tasks need" in result.stderr
    assert result.stdout.split()[:5] == ["method", "tasks", "faa", "caa", "ffm"]
    table = pd.read_csv("new/all.csv")
    assert table["faa"][2] == pytest.approx(hidekit.run(**tiny, method="lda").faa)


def test_workers_skip_what_is_finished_unless_its_images_changed(
    tiny, tmp_path, two_gpus, monkeypatch
):
    settings = tiny | {"method": "ncm", "data": shutil.copytree(tiny["data"], tmp_path / "data")}
    stored = hidekit.run(**settings)
    monkeypatch.setattr(submitit, "LocalExecutor", lambda *_: pytest.fail("a worker started"))
    assert hidekit.sweep(**settings, on="gpus")["run_dir"][0] == str(stored.folder)
    write_class(tmp_path / "data" / "test" / "plain", pattern=50, count=1)
    with pytest.raises(pytest.fail.Exception, match="a worker started"):
        hidekit.sweep(**settings, on="gpus")


def test_each_gpu_has_a_worker_and_a_crash_costs_only_its_own_runs(tiny, tmp_path, two_gpus):
    def note_gpu(run):
        (run.folder / "gpu").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        if run.config.seed == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    grid = ("ncm", 0), ("ncm", 1), (define()["Mine"], 0)
    orders = [workers.Order(configure(**tiny, method=m, seed=s), note_gpu) for m, s in grid]
    first, crashed, last = workers.carry_out(orders, tmp_path / "runs", "gpus")
    assert "Its worker ended early; see" in str(crashed)
    assert [hidekit.load(folder).config.method[:4] for folder in (first, last)] == ["ncm", "Mine"]
    # The third run goes to whichever GPU is free first.
    assert sorted(file.read_text() for file in tmp_path.glob("runs/ncm-*/gpu")) == ["3", "5"]
    assert (last / "gpu").read_text() in ("3", "5")


@pytest.mark.parametrize(
    ("given", "dropped"),
    [
        ({"mem_per_gpu": "8G"}, {"mem"}),
        ({"mem_per_cpu": "1G", "cpus_per_gpu": 2}, {"mem", "cpus_per_task"}),
        ({"additional_parameters": {"mem-per-cpu": "1G"}}, {"mem"}),
        ({"gres": "gpu:a100:1"}, {"gpus_per_node"}),
        ({"gres": "scratch:1", "mem": "8G"}, set()),
    ],
    ids=lambda value: "+".join(sorted(value)),
)
def test_a_users_slurm_option_replaces_the_default_of_its_kind(given, dropped):
    options = workers.slurm_options(given)
    assert options.items() >= given.items()
    assert workers.slurm_options({}).keys() - options.keys() == dropped


@pytest.mark.slow
@needs_slurm
def test_a_sweep_from_inside_a_job_gets_its_own_memory(tiny, tmp_path, monkeypatch):
    for name, value in {"JOB_ID": "7", "MEM_PER_NODE": "900", "CPU_BIND": "mask_cpu:0x40"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    options = {"gpus_per_node": None, "cpus_per_task": 1, "mem_per_cpu": "1G"}
    start = partial(hidekit.sweep, **tiny, method="ncm", on="slurm", slurm=options)
    with ThreadPool(1) as pool, slurm.cluster(tmp_path / "slurm", monkeypatch):
        table = pool.apply_async(start).get(timeout=120)
    assert table["error"].isna().all()
    assert os.environ["SLURM_MEM_PER_NODE"] == "900"


@pytest.mark.slow
@needs_slurm
def test_a_job_that_slurm_pre_empts_resumes(tiny, tmp_path, monkeypatch):
    settings, options = tiny | {"epochs": 30}, {"gpus_per_node": None, "cpus_per_task": 1, "mem": 0}
    start = partial(hidekit.sweep, **settings, method=["hide", "ncm"], on="slurm", slurm=options)
    with ThreadPool(1) as pool, slurm.cluster(tmp_path / "slurm", monkeypatch):
        sweep = pool.apply_async(start)  # On a failure, this kind of pool does not wait for it.
        (model,) = slurm.wait_for(lambda: list(tmp_path.glob("runs/hide-*/model.*")), "a task")
        before = store.read_model(model.parent)[1]
        job = slurm.output("squeue", "-h", "-o", "%F").split()[0] + "_0"
        slurm.output("scancel", "--signal=USR2", job)  # What Slurm sends before it pre-empts.
        slurm.wait_for(lambda: slurm.output("squeue", "-h", "-t", "PD", "-j", job), "the queue")
        assert not model.with_name(store.RECORD).exists()
        time.sleep(1.1)  # Slurm fails a job that starts in the second in which it was stopped.
        slurm.output("scontrol", "update", f"JobId={job}", "StartTime=now")
        table = sweep.get(timeout=120)
    assert table["error"].isna().all()
    assert store.read_model(model.parent)[1][: len(before)] == before  # Even their timings.
    assert Path(table["run_dir"][0]) == model.parent
    assert table["faa"][0] == hidekit.run(**settings, out="undisturbed").faa
