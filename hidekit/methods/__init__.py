"""The registry of methods. Nothing outside this package knows one from another."""

from hidekit.core.errors import HidekitError, check_choice
from hidekit.methods import fingerprint
from hidekit.methods.apg.method import APG
from hidekit.methods.base import Method
from hidekit.methods.coda import Coda
from hidekit.methods.dualprompt import DualPrompt
from hidekit.methods.ease import EASE
from hidekit.methods.finetune import FineTune, Joint
from hidekit.methods.frozen import Discriminant, NearestMean
from hidekit.methods.hide.method import HiDe, Naive
from hidekit.methods.inflora import InfLoRA
from hidekit.methods.l2p import L2P
from hidekit.methods.linear import LinearHead
from hidekit.methods.plus import HiDePlus
from hidekit.methods.ranpac import RandomProjection, RanPAC
from hidekit.methods.slca import SLCA
from hidekit.methods.sprompt import SPrompt, SPromptPlus

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        HiDe,
        Naive,
        HiDePlus,
        L2P,
        DualPrompt,
        SPrompt,
        SPromptPlus,
        Coda,
        APG,
        LinearHead,
        NearestMean,
        Discriminant,
        RanPAC,
        RandomProjection,
        InfLoRA,
        EASE,
        SLCA,
        FineTune,
        Joint,
    )
}


def method_name(method: object) -> str:
    """The `method` setting, from a name or a class. A user's class is `Name@hash`."""
    if isinstance(method, type):
        if not issubclass(method, Method) or method is Method:
            raise HidekitError(f"{method.__name__} must be a subclass of hidekit.Method.")
        return method.name if method in METHODS.values() else fingerprint.name_of(method)
    if not fingerprint.is_users(method):
        check_choice("method", method, METHODS)
    return str(method)


def method_class(name: str) -> type[Method]:
    return METHODS.get(name) or fingerprint.class_of(name)


def methods_with(capability: str) -> list[str]:
    return [name for name, method in METHODS.items() if capability in method.capabilities]
