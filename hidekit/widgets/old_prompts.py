"""CODA-Prompt's attention to earlier tasks' components."""

from collections.abc import Iterator, Mapping
from functools import cache

import pandas as pd

from hidekit.core.errors import HidekitError
from hidekit.figures.prompts import component_plot
from hidekit.methods.coda import Coda
from hidekit.probes.pools import component_attention, old_prompt_attention
from hidekit.runs.config import Config
from hidekit.runs.run import Run
from hidekit.study import Study
from hidekit.widgets.base import Choices, View, drawn
from hidekit.widgets.controls import menu, row, show
from hidekit.widgets.snippets import opening
from hidekit.widgets.training import Source, TrainingPanel


class OldPromptAttention(TrainingPanel):
    """Choose a block of a CODA-Prompt run: one given, a study's, or one of several named ones."""

    def __init__(self, runs: Run | Study | Mapping[str, Run]) -> None:
        named = runs if isinstance(runs, Mapping) else {"CODA-Prompt": runs}
        self._sources = {name: Source(run, method="coda") for name, run in named.items()}
        methods = [source.config.method_class for source in self._sources.values()]
        if not methods or not all(issubclass(method, Coda) for method in methods):
            raise HidekitError("This needs a run of coda, or a dict of named ones.")
        self._attention = cache(component_attention)
        first = next(iter(named))
        controls = {"run": menu("Run", list(named), first), "block": menu("Block", ["all"], "all")}
        show(controls["run"], len(named) > 1)
        super().__init__("old-prompts", controls, [row(*controls.values())], self._sources[first])

    def _link(self, changed: str | None) -> None:
        if changed in (None, "run"):
            self._source, block = self._sources[self.controls["run"].value], self.controls["block"]
            chosen = block.value
            block.options = ["all", *range(1, self._source.config.prompt_blocks + 1)]
            block.value = chosen if chosen in block.options else "all"

    def _recorded_views(self, config: Config, choices: Choices) -> Iterator[View]:
        run = self._sources[choices["run"]].find(config)
        if run is None:
            return
        weights, chosen = self._attention(run), "weights"
        block = None if choices["block"] == "all" else choices["block"]
        if block:
            chosen += f".query('block == {block}')"
        code = [
            f"shown = {opening(run.record)}",
            "weights = hidekit.probes.component_attention(shown)",
            f"print(hidekit.probes.old_prompt_attention({chosen}))",
            f"hidekit.figures.component_plot(weights, shown, block={block})",
        ]
        shares = old_prompt_attention(weights[weights["block"] == block] if block else weights)
        yield drawn(_summary(shares), code, lambda: component_plot(weights, run, block))


def _summary(shares: pd.DataFrame) -> str:
    later = shares.query("task > 1")
    if later.empty:
        return "A single task has no earlier components."
    return (
        f"From task 2 on, <b>{later['share'].mean():.2f}</b> of the attention goes to earlier "
        f"tasks' components. An even spread would give {later['even'].mean():.2f}."
    )
