"""What the study knows of one figure or table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from hidekit import probes
from hidekit.figures.canvas import Plot
from hidekit.figures.tables import Table
from hidekit.probes.embedding import separation_by_task
from hidekit.runs.run import Run
from hidekit.runs.store import Record
from hidekit.study.grid import Grid, Variant

Found = Mapping[Any, Sequence[Record]]
"""The records, one per seed, that each variant has."""

_AUDITED = 120  # Each is predicted five times over.


def _batch_dependence(run: Run) -> pd.DataFrame:
    test = run._stream.test
    rows = slice(None, None, max(1, len(test) // _AUDITED))
    images = [image.decode() for image in test.images[rows]]
    table = probes.batch_dependence(run, images, tasks=test.tasks[rows], batch_sizes=(8, 128))
    return table.assign(images=len(images))


def _correct(run: Run) -> pd.DataFrame:
    """Whether each test image is labelled rightly, in an order that no seed changes."""
    table, images = probes.predictions(run), run._stream.test.images
    order = sorted(range(len(images)), key=lambda row: images[row].key)
    return table["label"].eq(table["predicted"]).astype(int).iloc[order].to_frame("correct")


PROBES: dict[str, Callable[[Run], pd.DataFrame]] = {
    "tsne": partial(probes.embeddings, method="tsne"),
    "umap": partial(probes.embeddings, method="umap"),
    "separation": separation_by_task,
    "cka_by_task": probes.cka_by_task,
    "cka_by_block": probes.cka_by_block,
    "prompt_attention": probes.prompt_attention,
    "decomposition": lambda run: probes.decomposition(run).to_frame().T,
    "prompt_selection": probes.prompt_selection,
    "component_attention": probes.component_attention,
    "batch_dependence": _batch_dependence,
    "leakage": probes.leakage,
    "correct": _correct,
    "generated_prompts": probes.generated_prompts,
    "module_cost": lambda run: probes.module_cost(run).to_frame().T,
}


@dataclass(frozen=True)
class Experiment:
    variants: Callable[[Grid], Mapping[Any, Variant]]
    draw: Callable[[Found], Plot | Table]
    finding: Callable[[Found], str]
    partial: bool = False  # Whether it can be drawn with runs missing.
    scales: tuple[str, ...] = ("demo", "laptop", "paper")
