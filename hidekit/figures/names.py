"""Names for a legend that leave no changed setting unsaid."""

from collections.abc import Sequence
from pathlib import PurePath

from hidekit.methods.hide.method import HiDe
from hidekit.runs.config import Config
from hidekit.runs.records import method_title


def full_name(config: Config, others: Sequence[Config] = (), ignore: Sequence[str] = ()) -> str:
    """The method's title, and each setting that differs from `others` and is not in the title.

    HiDe-Prompt's statistics and CR weight are also named where they are not the usual ones.
    """
    settings, alternatives = config.as_dict(), []
    for other in others:
        differing = {k: v for k, v in other.as_dict().items() if settings.get(k, v) != v}
        if differing.keys() - ignore:
            given = config.changes() | other.changes()  # The rest follows from these.
            alternatives += [(key, value) for key, value in differing.items() if key in given]
    if issubclass(config.method_class, HiDe):
        declared = config.method_class.declared_settings()
        alternatives += [(key, declared[key].default) for key in ("statistics", "cr_weight")]

    title, unsaid = method_title(config), {}
    for key, value in alternatives:
        if key == "method" or key in ignore or settings.get(key, value) == value:
            continue
        if method_title(config.replace(**{key: value})) == title:
            unsaid[key] = f"{key}={PurePath(str(settings[key])).name}"
    return ", ".join([title, *unsaid.values()])
