"""Time the six rows of Table 3 from nothing: three trainings, then three more readouts."""

import argparse
from functools import partial
from pathlib import Path

from measuring import timed

import hidekit
from hidekit.config import configure
from hidekit.study.ablations import _PARTS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="A new folder for the runs.")
    parser.add_argument("--scale", default="laptop")
    given = parser.parse_args()
    given.out.mkdir(parents=True)
    trainings = set()
    for name, changes in _PARTS.items():
        key = configure(given.scale, **changes).training_key()
        seconds = timed(partial(hidekit.run, given.scale, out=given.out, **changes))
        print(f"{name:<16}{'readout' if key in trainings else 'training':<10}{seconds:6.1f} s")
        trainings.add(key)
