"""Continual-learning methods, behind one small interface."""

from hidekit.methods.base import Method
from hidekit.methods.frozen import Discriminant, NearestMean, RandomProjection
from hidekit.methods.hide import HiDe

METHODS: dict[str, type[Method]] = {
    "hide": HiDe,
    "naive": HiDe,  # The same learner, with the ensemble, CR, TII and TAP preset to off.
    "ncm": NearestMean,
    "lda": Discriminant,
    "ranpac-frozen": RandomProjection,
}
