"""The image inspector: test images one at a time."""

import html
from collections.abc import Iterator
from dataclasses import replace

import ipywidgets as ui
import numpy as np

from hidekit.figures.inspection import inspection_plot
from hidekit.probes.access import view
from hidekit.probes.inspection import inspect_image, predictions
from hidekit.runs.run import Run
from hidekit.widgets.base import Choices, Panel, View, button, drawn, menu, row, run_code, toggle


class ImageInspector(Panel):
    """Step through the test images, or only the mistakes.

    Without `save_image`, the picture that a saved notebook keeps has a blank for the image.
    """

    def __init__(self, run: Run, *, save_image: bool = True) -> None:
        self._save_image = save_image
        depth = view(run, "task prompts")[0].bank.backbone.depth
        self._run, table = run, predictions(run)
        self._all = table.index.tolist()
        self._mistakes = table.index[table["label"] != table["predicted"]].tolist()
        controls = {
            "image": ui.IntSlider(description="Image", max=len(table) - 1),
            "mistakes": toggle(f"Only the {len(self._mistakes)} mistakes", False),
            "block": menu("Attention of block", range(1, depth + 1), depth),
        }
        controls["image"].continuous_update = False
        controls["mistakes"].disabled = not self._mistakes
        self._steps = (
            button("Previous", lambda: self.step(-1)),
            button("Next", lambda: self.step(1)),
        )
        super().__init__("inspector", controls, [row(*self._steps, *controls.values())])

    def step(self, by: int = 1) -> None:
        """Move `by` images on, going round at either end."""
        slider, images = self.controls["image"], self._images()
        slider.value = images[(images.index(slider.value) + by) % len(images)]

    def _images(self) -> list[int]:
        return self._mistakes if self.controls["mistakes"].value else self._all

    def _link(self, changed: str | None) -> None:
        slider, images = self.controls["image"], self._images()
        slider.value = next((image for image in images if image >= slider.value), images[0])
        for control in self._steps:
            control.disabled = len(images) == 1

    def _static_png(self) -> bytes:
        if self._save_image:
            return super()._static_png()
        seen = inspect_image(self._run, self._wanted["image"], block=self._wanted["block"])
        blank = replace(seen, pixels=np.full_like(seen.pixels, 220))
        return inspection_plot(blank, self._run).png()

    def _views(self, choices: Choices) -> Iterator[View]:
        run, image, block = self._run, choices["image"], choices["block"]
        seen = inspect_image(run, image, block=block)
        summary = (
            f"Image {image} is <b>{html.escape(seen.label)}</b>, of task {seen.task}. It was "
            f"routed to task {seen.routed} and labelled <b>{html.escape(seen.predicted)}</b>: "
            f"{'right' if seen.label == seen.predicted else 'a mistake'}."
        )
        code = (
            f"shown = {run_code(run.config, run.folder.parent)}\n"
            f"seen = hidekit.probes.inspect_image(shown, {image}, block={block})\n"
            "print(seen.label, seen.task, seen.predicted, seen.routed)\n"
            "hidekit.figures.inspection_plot(seen, shown)"
        )
        yield drawn(summary, code, lambda: inspection_plot(seen, run))
