"""Which of a method's settings name its runs."""

from typing import Any

from hidekit.core.files import digest
from hidekit.core.settings import Protocol, declared
from hidekit.methods import METHODS, method_class
from hidekit.methods.base import Config, Method

RECIPE = 1  # Raise this when a change to the code changes what a configuration computes.
# A setting at its default names nothing, so a new one leaves every name as it is. But the first
# release named these whatever their values, and its runs must still be found. This never grows.
_ALWAYS = """epochs batch_size lr head_lr schedule crop flip keep_patches decay_at first_epochs
first_lr prompt_length prompt_blocks prefix ensemble alpha cr_weight cr_form cr_temperature module
rank router head statistics tii_head align_steps align_samples align_lr shrinkage projection query
pool_size top_k key_weight shared_length shared_blocks orthogonality optimiser train_logits routing
blend generator_block generated_prompts distort knowledge_epochs knowledge_growth knowledge_draws
knowledge_batch""".split()  # noqa: SIM905
_DESCRIPTIVE = ("name", "title", "colour", "recipes", "Settings", "ReadoutSettings")


def shipped_base(method: type[Method]) -> type[Method]:
    """The method itself, or the one that a user's class varies, or `Method`."""
    return next((base for base in method.__mro__ if base in METHODS.values()), Method)


def of_training(config: Config, bank: str, images: str) -> str:
    """The first of the two hashes in a run's name."""
    return digest(RECIPE, bank, images, config.seed, training(method_class(config.method), config))


def training(method: type[Method], config: Config) -> dict[str, Any]:
    """Runs that agree in this, and in their inputs, share a training."""
    base = shipped_base(method)
    if base is Method:  # It may read any setting.
        every = {k: v for m in [*METHODS.values()][::-1] for k, v in m.declared_settings().items()}
        changed = [key for key, setting in every.items() if getattr(config, key) != setting.default]
        return {key: getattr(config, key) for key in ("method", *changed)} | config.own
    if method is base and not base.trains:
        return {}
    named = base.training_name(config, {"method": base.name} | _values(base, config, "Settings"))
    return named | _added(method, config, "Settings") if _retrains(method) else named


def readout(method: type[Method], config: Config) -> dict[str, Any]:
    """The rest of a run's name."""
    protocol = {
        k: v for k, own in declared(Protocol).items() if (v := getattr(config, k)) != own[1]
    }
    base = shipped_base(method)
    added = _added(method, config, "") if base not in (method, Method) else {}
    return protocol | _values(base, config, "ReadoutSettings") | added


def _values(method: type[Method], config: Config, holder: str) -> dict[str, Any]:
    return {
        key: getattr(config, key)
        for key, setting in method.declared_settings(holder).items()
        if key in _ALWAYS or getattr(config, key) != setting.default
    }


def _added(method: type[Method], config: Config, holder: str) -> dict[str, Any]:
    """A variant's code, and the settings that it declares."""
    keys = method.declared_settings(holder).keys() - shipped_base(method).declared_settings().keys()
    return {key: getattr(config, key) for key in ("method", *keys)}


def _retrains(method: type[Method]) -> bool:
    """Whether a variant overrides anything but how a finished training is read out."""
    base = shipped_base(method)
    own = [vars(each) for each in method.__mro__ if each not in base.__mro__]
    names = {k for each in own for k, v in each.items() if callable(v) or not k.startswith("_")}
    return any(hasattr(base, name) for name in names.difference(_DESCRIPTIVE, base.readout_hooks))
