"""Run by test_nothing_lost.py: kills, a full disk and a race, each in a forked process."""

import json
import multiprocessing
import random
import resource
import sys
import time
from pathlib import Path

import torch

import hidekit
from hidekit.runs import store

SETTINGS = json.loads(sys.argv[1])


def start(out, most_bytes=resource.RLIM_INFINITY):
    def child():
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
        try:
            hidekit.run(**SETTINGS, out=out)
        except (hidekit.HidekitError, OSError) as error:
            print(error)
            sys.exit(3)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    return process


def finished_tasks(out):
    return [h for file in Path(out).glob("*/model.*") for h in store.read_model(file.parent)[1]]


def finish(out):
    run = hidekit.run(**SETTINGS, out=out)
    assert run.accuracy == reference.accuracy
    models = (store.read_model(folder)[0] for folder in (run.folder, reference.folder))
    torch.testing.assert_close(*models, atol=0, rtol=0)
    assert sorted(file.name for file in run.folder.iterdir()) == [store.MODEL, store.RECORD]


torch.set_num_threads(1)  # A thread pool does not survive a fork.
reference = hidekit.run(**SETTINGS, out="reference")
started = time.monotonic()
start("timed").join()
seconds, moments, kills, attempt = time.monotonic() - started, random.Random(0), 0, 0
while kills < 20:
    out = f"killed-{attempt}"
    before, process = finished_tasks(out), start(out)
    process.join(moments.uniform(0, 0.8 * seconds))
    process.kill()
    process.join()
    kills += process.exitcode != 0
    assert finished_tasks(out)[: len(before)] == before  # Even their timings.
    for file in sorted(Path(out).glob(".bank/*/*/*.safetensors"))[:1]:
        file.write_bytes(file.read_bytes()[: moments.randrange(200)])
    if process.exitcode == 0 or kills == 20:
        finish(out)
        attempt += 1
print(f"{kills} kills")

process = start("full", most_bytes=(reference.folder / store.MODEL).stat().st_size * 4 // 5)
process.join()
assert (process.exitcode, len(finished_tasks("full"))) == (3, 2)
finish("full")

racers = [start("race"), start("race")]
for process in racers:
    process.join()
assert [process.exitcode for process in racers] == [0, 0]
finish("race")
