"""Splitting a data set by published lists of its files."""

import re
import unicodedata
from pathlib import Path

from hidekit.core.errors import HidekitError, listing
from hidekit.data.files import SUFFIXES
from hidekit.data.folders import Classes
from hidekit.data.images import Image

# A line up to the end of its path. Other columns, YAML's dash or a quote may come before that.
_ENTRY = re.compile(rf"""(.+?(?:{"|".join(map(re.escape, SUFFIXES))}))(?=$|["'\s,;])""", re.I)
_START = re.compile(r"""^\s*(?:-\s+)?["']?|[,;\t]\s*["']?|^\s*\d+ +["']?|["'] +["']""")


def split_by_lists(
    parts: list[Classes], train_list: str | None, test_list: str | None
) -> tuple[Classes, Classes]:
    """Divide all the images of `parts` anew. A side without a list gets what the other leaves."""
    pool = {name: [image for part in parts for image in part.get(name, [])] for name in parts[0]}
    train, test = (_listed(Path(file), pool) if file else set() for file in (train_list, test_list))
    if both := train & test:
        names = listing(sorted(image.name for image in both))
        raise HidekitError(f"train_list and test_list both name {names}.")
    everything = {image for images in pool.values() for image in images}
    train, test = train or everything - test, test or everything - train
    return (
        {name: [image for image in images if image in train] for name, images in pool.items()},
        {name: [image for image in images if image in test] for name, images in pool.items()},
    )


def _listed(file: Path, pool: Classes) -> set[Image]:
    """The images whose paths end as the list's entries do."""
    by_name: dict[str, list[tuple[list[str], Image]]] = {}
    for label, images in pool.items():
        for image in images:
            path = _steps(image.name)
            path = path if len(path) > 1 else [label, *path]
            by_name.setdefault(path[-1], []).append((path, image))
    found = set()
    faults: dict[str, list[str]] = {"the data lacks": [], "could each be several images": []}
    for line in _entries(file):
        for start in _START.finditer(line):  # A comma may also be part of the path.
            steps = _steps(entry := line[start.end() :])
            matches = by_name.get(steps[-1], [])
            for depth in range(2, len(steps) + 1):  # The folder must agree; more settles a tie.
                if depth == 2 or len(matches) > 1:
                    matches = [match for match in matches if match[0][-depth:] == steps[-depth:]]
            if len(matches) == 1:
                break
        if len(matches) == 1:
            found.add(matches[0][1])
        else:
            faults["could each be several images" if matches else "the data lacks"].append(entry)
    if problems := [f"files that {fault}: {listing(e)}" for fault, e in faults.items() if e]:
        raise HidekitError(f"{file} names {'; and '.join(problems)}.")
    return found


def _entries(file: Path) -> list[str]:
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise HidekitError(f"{file} is not UTF-8 text; save it in that encoding.") from error
    except OSError as error:
        raise HidekitError(f"Could not read the list {file} ({error.strerror}).") from error
    entries = [found[1] for line in lines if (found := _ENTRY.match(line)) and line[0] != "#"]
    if not entries:
        raise HidekitError(
            f"{file} names no image; it should be UTF-8, with one path on each line."
        )
    return entries


def _steps(path: str) -> list[str]:
    return [step for step in re.split(r"[/\\]", unicodedata.normalize("NFC", path)) if step != "."]
