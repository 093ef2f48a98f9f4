"""Splitting a data set by published lists of its files."""

import re
import unicodedata
from pathlib import Path, PurePath
from typing import NamedTuple

from hidekit.core.errors import HidekitError, listing
from hidekit.data.files import SUFFIXES
from hidekit.data.folders import Classes
from hidekit.data.images import Image

_SUFFIX = re.compile(rf"""(?:{"|".join(map(re.escape, SUFFIXES))})(?=$|["'\s,;|])""", re.I)
# Where a path may begin: after YAML's dash, another column, a row's number or a quote.
_START = re.compile(r"""^\s*(?:-\s+)?["']?|[,;|\t]\s*["']?|^\s*\d+ +["']?|["'] +["']""")
_BETWEEN_FIELDS = re.compile(r"""[,;|\t"'\[\]]""")
_YAML_LABEL = re.compile(r"\s*-\s+\d+\s*")


class _Known(NamedTuple):
    """An image of the data set, and the folders and name that make up its path."""

    steps: list[str]
    image: Image


def split_by_lists(
    parts: list[Classes], train_list: str | None, test_list: str | None
) -> tuple[Classes, Classes]:
    """Divide all the images of `parts` anew. A side without a list gets what the other leaves."""
    pool: Classes = {}
    for part in parts:
        for name, images in part.items():
            pool.setdefault(name, []).extend(images)
    train = _listed(Path(train_list), pool) if train_list else set()
    test = _listed(Path(test_list), pool) if test_list else set()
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
    by_name: dict[str, list[_Known]] = {}
    for label, images in pool.items():
        for image in images:
            path = _steps(image.name)
            path = path if len(path) > 1 else [label, *path]
            by_name.setdefault(path[-1], []).append(_Known(path, image))
    found = set()
    faults: dict[str, list[str]] = {"the data lacks": [], "could each be several images": []}
    for line in _entries(file, {PurePath(name).stem for name in by_name}):
        for start in _START.finditer(line):  # A comma may also be part of the path.
            entry = line[start.end() :]
            steps = _steps(entry)
            matches = _matching(steps, by_name.get(steps[-1], []))
            if len(matches) == 1:
                found.add(matches[0].image)
                break
        else:
            faults["could each be several images" if matches else "the data lacks"].append(entry)
    if problems := [f"files that {fault}: {listing(e)}" for fault, e in faults.items() if e]:
        raise HidekitError(f"{file} names {'; and '.join(problems)}.")
    return found


def _matching(steps: list[str], namesakes: list[_Known]) -> list[_Known]:
    """The image's folder must agree with the entry. The folders above it only settle a tie."""
    matches = namesakes
    for depth in range(2, len(steps) + 1):
        if depth == 2 or len(matches) > 1:
            matches = [match for match in matches if match.steps[-depth:] == steps[-depth:]]
    return matches


def _entries(file: Path, stems: set[str]) -> list[str]:
    """Each line that has a path, up to the end of that path.

    Other lines are headers and labels, unless they have one of the `stems` of the images' names.
    """
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise HidekitError(f"{file} is not UTF-8 text; save it in that encoding.") from error
    except OSError as error:
        raise HidekitError(f"Could not read the list {file} ({error.strerror}).") from error
    entries = []
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith("#") or _YAML_LABEL.fullmatch(line):
            continue
        ends = [suffix.end() for suffix in _SUFFIX.finditer(line)]
        if len(ends) > 1:
            raise HidekitError(
                f"Line {number} of {file} has {len(ends)} paths; put one on each line."
            )
        if ends:
            entries.append(line[: ends[0]])
        elif named := stems & _possible_stems(line):
            raise HidekitError(
                f"Line {number} of {file} seems to name the image {min(named)}, but not by its "
                "whole path; give each path with its suffix, on a line of its own."
            )
    if not entries:
        raise HidekitError(
            f"{file} names no image; it should be UTF-8, with one path on each line."
        )
    return entries


def _possible_stems(line: str) -> set[str]:
    """The last name in each field: whole, without a word before or after it, or without suffix."""
    names = set()
    for field in _BETWEEN_FIELDS.split(line):
        last = _steps(field.strip())[-1]
        names |= {last, last.partition(" ")[2], last.rpartition(" ")[0]}
    return names | {name.rpartition(".")[0] for name in names}


def _steps(path: str) -> list[str]:
    *folders, name = re.split(r"[/\\]", unicodedata.normalize("NFC", path))
    return [folder for folder in folders if folder != "."] + [name]
