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
fingerprint.note_as_imported(list(METHODS.values()))


def method_name(method: object) -> str:
    """The `method` setting, from a name or a class. It names the code as that is now."""
    if not isinstance(method, type):
        method = method_class(str(method))
    if not issubclass(method, Method) or method is Method:
        raise HidekitError(f"{method.__name__} must be a subclass of hidekit.Method.")
    if method not in METHODS.values():
        return fingerprint.name_of(method)
    return method.name if fingerprint.is_reusable(method) else method.name + fingerprint.EDITED


def method_class(name: str) -> type[Method]:
    if fingerprint.is_users(name):
        return fingerprint.class_of(name)
    name = name.removesuffix(fingerprint.EDITED)
    check_choice("method", name, METHODS)
    return METHODS[name]


def methods_with(kind: type | tuple[type, ...]) -> list[str]:
    """The names of hidekit's methods that are of this class."""
    return [name for name, method in METHODS.items() if issubclass(method, kind)]
