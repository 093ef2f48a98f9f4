import json
import os
import sys

import pytest
from helpers import ROOT, python


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and a limit on file sizes")
def test_kills_a_full_disk_a_cut_cache_and_a_race_all_end_in_the_same_numbers(tiny):
    result = python(ROOT / "tests" / "mishaps.py", json.dumps(tiny), env={"OMP_NUM_THREADS": "1"})
    assert result.returncode == 0, result.stderr
    assert "20 kills" in result.stdout
    assert "model.safetensors could not be written" in result.stdout


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_colleagues_can_read_a_model_as_they_can_its_record(trained):
    assert len({file.stat().st_mode for file in trained.folder.glob("[mr]*")}) == 1
