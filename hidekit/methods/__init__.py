"""Continual-learning methods, behind one small interface."""

from hidekit import naming
from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.methods.apg.method import APG
from hidekit.methods.base import Method
from hidekit.methods.coda import Coda
from hidekit.methods.dualprompt import DualPrompt
from hidekit.methods.finetune import FineTune, Joint
from hidekit.methods.frozen import Discriminant, NearestMean, RandomProjection
from hidekit.methods.hide import HiDe
from hidekit.methods.l2p import L2P
from hidekit.methods.own import Own
from hidekit.methods.plus import HiDePlus
from hidekit.methods.ranpac import RanPAC
from hidekit.methods.slca import SLCA
from hidekit.methods.sprompt import SPrompt

METHODS: dict[str, type[Method]] = {
    "hide": HiDe,
    "naive": HiDe,  # The same learner, with the ensemble, CR, TII and TAP preset to off.
    "hide+": HiDePlus,
    "l2p": L2P,
    "dualprompt": DualPrompt,
    "sprompt": SPrompt,
    "sprompt++": SPrompt,  # The same learner, preset to one head.
    "coda": Coda,
    "apg": APG,
    "ncm": NearestMean,
    "lda": Discriminant,
    "ranpac": RanPAC,
    "ranpac-frozen": RandomProjection,
    "slca": SLCA,
    "finetune": FineTune,
    "joint": Joint,
}


def new_method(config: Config, bank: Bank, *, to_learn: bool) -> Method:
    if config.method in METHODS:
        return METHODS[config.method](config, bank)
    return Own(config, bank, naming.class_of(config.method, or_newer=not to_learn))
