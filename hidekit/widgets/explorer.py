"""The embedding explorer: uninstructed beside instructed features."""

from collections.abc import Iterator

from hidekit.data.stream import class_ranges
from hidekit.figures.representations import embedding_plot
from hidekit.probes.access import view
from hidekit.probes.embedding import METHODS, embeddings
from hidekit.runs.run import Run
from hidekit.widgets.base import Choices, Panel, Several, View, drawn, menu, row, run_code


class EmbeddingExplorer(Panel):
    """Choose a task, its classes, t-SNE or UMAP, and the prompt."""

    def __init__(self, run: Run) -> None:
        per_task = "task prompts" in view(run)[0].capabilities
        self._run = run
        numbers = range(1, run.config.tasks + 1)
        prompts = {"none": "none", "own": "own", "routed": "routed"}
        controls = {
            "task": menu("Task", {str(n): n for n in numbers} | {"all": "all"}, 1),
            "prompt": menu(
                "Prompt", prompts | {f"task {n}'s": n for n in numbers if per_task}, "own"
            ),
            "method": menu("Method", {name: key for key, name in METHODS.items()}, "tsne"),
            "classes": Several("Classes"),
        }
        super().__init__(
            "explorer", controls, [row(*[*controls.values()][:3]), controls["classes"]]
        )

    def _link(self, changed: str | None) -> None:
        if changed in (None, "task"):
            task, names = self.controls["task"].value, self._run.classes
            if task != "all":
                stream = self._run._stream
                names = [stream.classes[c] for c in class_ranges(stream.task_sizes)[task - 1]]
            self.controls["classes"].options = names
            self.controls["classes"].value = names

    def _views(self, choices: Choices) -> Iterator[View]:
        run = self._run
        options: Choices = {"classes": list(choices["classes"])} | {
            key: choices[key] for key in ("prompt", "method")
        }
        frame = embeddings(run, **options)
        scores = frame.groupby("features", sort=False)["separation"].first().dropna()
        summary = " &emsp; ".join(f"{name} <b>{score:.2f}</b>" for name, score in scores.items())
        arguments = ", ".join(f"{key}={value!r}" for key, value in options.items())
        code = (
            f"shown = {run_code(run.config, run.folder.parent)}\n"
            f"points = hidekit.probes.embeddings(shown, {arguments})\n"
            'print(points.groupby("features")["separation"].first())\n'
            "hidekit.figures.embedding_plot(points, shown)"
        )
        summary = f"Separation, from −1 to 1: {summary or 'it needs two classes.'}"
        yield drawn(summary, code, lambda: embedding_plot(frame, run))
