"""S-Prompt (Wang et al., 2022, arXiv:2207.12819), as the HiDe-Prompt paper adapts it.

Each task trains a prefix, a key and its rows of the head, and none of them changes afterwards. An
image receives the prefix whose key is nearest to its query. In S-Prompt only that task's classes
then compete; in S-Prompt++ all of them do. That is the naive architecture, without statistics.
"""

from dataclasses import dataclass

from hidekit.core.errors import HidekitError
from hidekit.methods.base import Config
from hidekit.methods.hide.prompts import ROUTERS, TaskPrompts, with_module
from hidekit.methods.presets import Situation


class SPromptPlus(TaskPrompts):
    name, title, colour = "sprompt++", "S-Prompt++", "#E69F00"

    @dataclass
    class Settings(TaskPrompts.Settings):
        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            self.switch_parts_off(case)
            if case.published:
                self.prompt_length = 20
            elif self.module == "prefix":
                self.lr = 0.3 if case.tuned and case.backbone == "dinov2-small" else 0.1
            if case.released:
                self.set_released_baseline(case)
                self.schedule, self.accumulate, self.clip = "constant", 1, 1
                if case.data == "five-datasets":
                    self.prompt_length = 40

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        if config.router in ("tii", "lda") or config.head in ("tap", "lda"):
            raise HidekitError(
                f"{config.method} keeps no class statistics, so its router is keys or true and its "
                "head trained or per-task; for the others, set method to naive."
            )

    @classmethod
    def variant_title(cls, config: Config) -> str:
        name = SPrompt.title if config.head == "per-task" else SPromptPlus.title
        if config.scenario != "task":
            name += ROUTERS[config.router]
        return with_module(name, config)


class SPrompt(SPromptPlus):
    name, title, colour = "sprompt", "S-Prompt", "#DDCC77"

    @dataclass
    class Settings(SPromptPlus.Settings):
        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            self.head = "per-task"
