"""S-Prompt (Wang et al., 2022, arXiv:2207.12819), as the HiDe-Prompt paper adapts it.

Each task trains a prefix, a key and its rows of the head, and none of them changes afterwards. An
image receives the prefix whose key is nearest to its query. In S-Prompt only that task's classes
then compete; in S-Prompt++ all of them do. That is the naive architecture, without statistics.
"""

from hidekit.core.errors import HidekitError
from hidekit.data.stream import Task
from hidekit.methods.base import Config, Load
from hidekit.methods.hide.method import ROUTERS, TITLES, Naive
from hidekit.methods.trainer import RELEASED


class SPromptPlus(Naive):
    name, title, colour = "sprompt++", "S-Prompt++", "#E69F00"
    capabilities = ("task prompts",)
    without_settings = (
        *("statistics", "tii_head", "shrinkage", "align_steps", "align_samples", "align_lr"),
    )
    recipes = {
        "small module=prefix": {"lr": 0.1},
        "tuned backbone=dinov2-small module=prefix": {"lr": 0.3},
        "published": {"prompt_length": 20},
        "recipe=released": RELEASED,
        "recipe=released data=five-datasets": {"prompt_length": 40},
    }

    def remember(self, task: Task) -> None:
        """Nothing but what was trained."""

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        if config.router in ("tii", "lda") or config.head in ("tap", "lda"):
            raise HidekitError(
                f"{config.method} keeps no class statistics, so its router is keys or true and its "
                "head trained or per-task; for the others, set method to naive."
            )

    @classmethod
    def cost_in_passes(cls, config: Config, load: Load) -> float:
        return super().cost_in_passes(config, load) - load.train

    @classmethod
    def variant_title(cls, config: Config) -> str:
        name = SPrompt.title if config.head == "per-task" else SPromptPlus.title
        name += ROUTERS[config.router] * (config.scenario != "task")
        return name + f" ({TITLES[config.module]})" * (config.module != "prefix")


class SPrompt(SPromptPlus):
    name, title, colour = "sprompt", "S-Prompt", "#DDCC77"
    recipes = {"": {"head": "per-task"}}
