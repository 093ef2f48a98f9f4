"""The embedding explorer: uninstructed beside instructed features."""

from collections.abc import Iterator

from hidekit.data.stream import class_ranges
from hidekit.figures.representations import embedding_plot
from hidekit.methods.hide.prompts import TaskPrompts
from hidekit.probes.embedding import METHODS, embeddings
from hidekit.runs.config import Config
from hidekit.runs.run import Run
from hidekit.study import Study
from hidekit.widgets.base import Choices, View, drawn
from hidekit.widgets.controls import Several, menu, row
from hidekit.widgets.snippets import keywords, opening
from hidekit.widgets.training import Source, TrainingPanel


class EmbeddingExplorer(TrainingPanel):
    """Choose a task, its classes, t-SNE or UMAP, and the prompt."""

    def __init__(self, run: Run | Study) -> None:
        source = Source(run, method="hide")
        numbers = range(1, source.config.tasks + 1)
        prompts: Choices = {"none": "none", "own": "own", "routed": "routed"}
        if issubclass(source.config.method_class, TaskPrompts):
            prompts |= {f"task {number}'s": number for number in numbers}
        menus = {
            "task": menu("Task", [*numbers, "all"], 1),
            "prompt": menu("Prompt", prompts, "own"),
            "method": menu("Method", {name: key for key, name in METHODS.items()}, "tsne"),
        }
        classes = Several("Classes")
        rows = [row(*menus.values()), classes]
        super().__init__("explorer", menus | {"classes": classes}, rows, source)

    def _link(self, changed: str | None) -> None:
        if changed in (None, "task") and (run := self._source.find(self._source.config)):
            boxes, names = self.controls["classes"], _classes(run, self.controls["task"].value)
            if names != boxes.options:
                boxes.options = boxes.value = names

    def _recorded_views(self, config: Config, choices: Choices) -> Iterator[View]:
        run = self._source.find(config)
        if run is None:
            return
        options: Choices = {"classes": list(choices["classes"])}
        if choices["classes"] == _classes(run, choices["task"]):  # A record may hold this view.
            options = {"task": None if choices["task"] == "all" else choices["task"]}
        options |= {"prompt": choices["prompt"], "method": choices["method"]}
        points = embeddings(run, **options)
        scores = points.groupby("features", sort=False)["separation"].first().dropna()
        numbers = " &emsp; ".join(f"{name} <b>{score:.2f}</b>" for name, score in scores.items())
        code = [
            f"shown = {opening(run.record)}",
            f"points = hidekit.probes.embeddings(shown, {keywords(options)})",
            "print(points.groupby('features')['separation'].first())",
            "hidekit.figures.embedding_plot(points, shown)",
        ]
        summary = f"Separation, from −1 to 1: {numbers or 'it needs two classes.'}"
        yield drawn(summary, code, lambda: embedding_plot(points, run))


def _classes(run: Run, task: int | str) -> tuple[str, ...]:
    if isinstance(task, str) or run.config.scenario == "domain":  # Each domain has every class.
        return tuple(run.classes)
    return tuple(run.classes[c] for c in class_ranges(run.record["task_sizes"])[task - 1])
