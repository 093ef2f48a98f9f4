"""The image inspector: test images one at a time."""

import html
from collections.abc import Iterator
from dataclasses import replace

import ipywidgets as ui
import numpy as np

from hidekit.figures.inspection import inspection_plot
from hidekit.methods.hide.prompts import TaskPrompts
from hidekit.probes.access import view
from hidekit.probes.inspection import inspect_image, predictions
from hidekit.runs.config import Config
from hidekit.runs.records import SHIPPED, source_of
from hidekit.runs.run import Run
from hidekit.study import Study
from hidekit.widgets.base import Choices, View, drawn
from hidekit.widgets.controls import button, menu, row, show, toggle
from hidekit.widgets.snippets import opening
from hidekit.widgets.training import Source, TrainingPanel


class ImageInspector(TrainingPanel):
    """Step through the test images, or only the mistakes.

    Without `save_image`, the picture that a saved notebook keeps has a blank for the image.
    """

    def __init__(self, run: Run | Study, *, save_image: bool = True) -> None:
        self._save_image = save_image
        self._run: Run | None = None  # Until there is one with a model.
        self._mistakes: list[int] = []
        controls = {
            "image": ui.IntSlider(description="Image", continuous_update=False),
            "mistakes": toggle("Only the mistakes", False),
            "block": menu("Attention of block", [1], 1),
        }
        self._steps = (
            button("Previous", lambda: self.step(-1)),
            button("Next", lambda: self.step(1)),
        )
        self._row = row(*self._steps, *controls.values())
        super().__init__("inspector", controls, [self._row], Source(run, method="hide"))

    def step(self, by: int = 1) -> None:
        """Move `by` images on, going round at either end."""
        slider, images = self.controls["image"], self._images()
        slider.value = images[(images.index(slider.value) + by) % len(images)]

    def _images(self) -> list[int]:
        if self.controls["mistakes"].value:
            return self._mistakes
        return list(range(self.controls["image"].max + 1))

    def _link(self, changed: str | None) -> None:
        if self._run is None:
            run = self._source.find(self._source.config)
            if run and source_of(run.record) != SHIPPED:
                self._fill_controls(run)
        show(self._row, self._run is not None)
        slider, images = self.controls["image"], self._images()
        slider.value = next((image for image in images if image >= slider.value), images[0])
        for control in self._steps:
            control.disabled = len(images) == 1

    def _fill_controls(self, run: Run) -> None:
        depth = view(run, TaskPrompts)[0].bank.backbone.depth
        self._run, table = run, predictions(run)
        self._mistakes = table.index[table["label"] != table["predicted"]].tolist()
        self.controls["image"].max = len(table) - 1
        self.controls["mistakes"].description = f"Only the {len(self._mistakes)} mistakes"
        self.controls["mistakes"].disabled = not self._mistakes
        self.controls["block"].options = range(1, depth + 1)
        self.controls["block"].value = depth

    def _static_png(self) -> bytes:
        if self._save_image or self._run is None:
            return super()._static_png()
        seen = inspect_image(self._run, self._wanted["image"], block=self._wanted["block"])
        blank = replace(seen, pixels=np.full_like(seen.pixels, 220))
        return inspection_plot(blank, self._run).png()

    def _recorded_views(self, config: Config, choices: Choices) -> Iterator[View]:
        run, image, block = self._run, choices["image"], choices["block"]
        if run is None:
            return
        seen = inspect_image(run, image, block=block)
        summary = (
            f"Image {image} is <b>{html.escape(seen.label)}</b>, of task {seen.task}. It was "
            f"routed to task {seen.routed} and labelled <b>{html.escape(seen.predicted)}</b>: "
            f"{'right' if seen.label == seen.predicted else 'a mistake'}."
        )
        code = [
            f"shown = {opening(run.record)}",
            f"seen = hidekit.probes.inspect_image(shown, {image}, block={block})",
            "print(seen.label, seen.task, seen.predicted, seen.routed)",
            "hidekit.figures.inspection_plot(seen, shown)",
        ]
        yield drawn(summary, code, lambda: inspection_plot(seen, run))
