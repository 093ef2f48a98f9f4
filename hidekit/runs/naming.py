"""Which settings name a run's training, and which name the rest of it."""

from hidekit.core.files import digest
from hidekit.core.settings import Settings
from hidekit.methods import fingerprint, method_class
from hidekit.methods.base import Method
from hidekit.methods.presets import Values
from hidekit.runs.migration import without_old_values

RECIPE = 1  # Raise this when a change to the code changes what a configuration computes.
# A variant that overrides only these leaves the training as it is.
_NOT_OF_TRAINING = {
    *("name", "title", "colour", "version", "Settings", "ReadoutSettings"),
    *("router", "head", "score", "task_logits"),
}


def of_training(config: Settings, bank: str, images: str) -> str:
    """The first of the two hashes in a run's name."""
    return digest(RECIPE, bank, images, config.seed, training(config))


def training(config: Settings) -> Values:
    """Runs that agree in this, and in their inputs, share a training."""
    method = method_class(config.method)
    base = method.shipped_base()
    if base is Method:
        return {"method": config.method} | config.of_method
    named = {}
    if base.trains:
        named = base.training_name(config, {"method": base.name} | _values(config, readout=False))
    if _overrides_training(method):
        return named | {"method": config.method} | _added(config, readout=False)
    return named


def readout(config: Settings) -> Values:
    """The rest of a run's name."""
    protocol = {key: getattr(config, key) for key in ("scenario", "recipe", "interim_share")}
    named = without_old_values(protocol) | _values(config, readout=True)
    return named | _added(config, readout=True) | _added(config, readout=False)


def can_reuse_training(method: type[Method]) -> bool:
    """Whether its training is by code that is known to be that of the stored runs."""
    trainer = method if _overrides_training(method) else method.shipped_base()
    return fingerprint.is_reusable(trainer)


def _values(config: Settings, readout: bool) -> Values:
    base = method_class(config.method).shipped_base()
    keys = [key for key, setting in base.declared_settings().items() if setting.readout == readout]
    return without_old_values({key: getattr(config, key) for key in keys})


def _added(config: Settings, readout: bool) -> Values:
    added = method_class(config.method).added_settings()
    keys = [key for key, setting in added.items() if setting.readout == readout]
    return {key: config.of_method.get(key) for key in keys}


def _overrides_training(method: type[Method]) -> bool:
    base = method.shipped_base()
    return any(
        hasattr(base, name) and (callable(value) or not name.startswith("_"))
        for variant in method.__mro__
        if variant not in base.__mro__
        for name, value in vars(variant).items()
        if name not in _NOT_OF_TRAINING
    )
