"""CODA-Prompt's attention to earlier tasks' components."""

from collections.abc import Iterator, Mapping

import pandas as pd

from hidekit.core.errors import HidekitError
from hidekit.figures.prompts import component_plot
from hidekit.probes.pools import component_attention, old_prompt_attention
from hidekit.runs.run import Run
from hidekit.widgets.base import Choices, Panel, View, drawn, menu, row, run_code


class OldPromptAttention(Panel):
    """Choose a block, and one of several named CODA-Prompt runs."""

    def __init__(self, runs: Run | Mapping[str, Run]) -> None:
        self._runs = {runs.record["id"]: runs} if isinstance(runs, Run) else dict(runs)
        if not self._runs:
            raise HidekitError("Give a run of coda, or a dict of named ones.")
        self._frames = {name: component_attention(run) for name, run in self._runs.items()}
        controls = {
            "run": menu("Run", list(self._runs), next(iter(self._runs))),
            "block": menu("Block", ["all"], "all"),
        }
        controls["run"].disabled = len(self._runs) == 1
        super().__init__("old-prompts", controls, [row(*controls.values())])

    def _link(self, changed: str | None) -> None:
        if changed in (None, "run"):
            block, run = self.controls["block"], self._runs[self.controls["run"].value]
            chosen, options = block.value, ["all", *range(1, run.config.prompt_blocks + 1)]
            block.options = options
            block.value = chosen if chosen in options else "all"

    def _views(self, choices: Choices) -> Iterator[View]:
        run, frame = self._runs[choices["run"]], self._frames[choices["run"]]
        block = None if choices["block"] == "all" else choices["block"]
        code = (
            f"shown = {run_code(run.config, run.folder.parent)}\n"
            "weights = hidekit.probes.component_attention(shown)\n"
            "print(hidekit.probes.old_prompt_attention(weights))\n"
            f"hidekit.figures.component_plot(weights, shown, block={block})"
        )
        shares = old_prompt_attention(frame if block is None else frame[frame["block"] == block])
        yield drawn(_summary(shares), code, lambda: component_plot(frame, run, block))


def _summary(shares: pd.DataFrame) -> str:
    later = shares.query("task > 1")
    if later.empty:
        return "A single task has no earlier components."
    return (
        f"From task 2 on, <b>{later['share'].mean():.2f}</b> of the attention goes to earlier "
        f"tasks' components. An even spread would give {later['even'].mean():.2f}."
    )
