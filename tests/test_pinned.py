"""What the first release computed on a tiny input. No change to the code may move it."""

import json
import os

import numpy as np
import pytest
import torch
from helpers import ROOT
from sklearn.datasets import load_digits

import hidekit

STORED = ROOT / "tests" / "stored"
PINNED = json.loads((STORED / "pinned.json").read_text())
SETTINGS = PINNED.pop("settings")  # Every one of them, so that presets play no part.
PICTURES = list((15 * load_digits().images[-2:]).astype(np.uint8))
# Another processor rounds differently. On one machine, 2e-5 holds.
TOLERANCE = float(os.environ.get("HIDEKIT_TEST_TOLERANCE", 5e-3))


@pytest.mark.parametrize("case", PINNED)
def test_a_runs_name_record_and_logits_are_those_of_the_first_release(case, tmp_path, monkeypatch):
    monkeypatch.chdir(STORED)
    settings, record, logits = PINNED[case].values()
    run = hidekit.run(**SETTINGS | settings, out=tmp_path)
    assert run.folder.name == record["id"]
    assert {key: run.record[key] for key in record} == record
    for key, value in (SETTINGS | settings).items():
        assert key == "backbone" or run.record["config"][key] == getattr(run.config, key) == value
    ours = run.logits(PICTURES, task=2 if case == "hide-task" else None).nan_to_num(neginf=-99)
    torch.testing.assert_close(ours, torch.tensor(logits), atol=TOLERANCE, rtol=TOLERANCE)
