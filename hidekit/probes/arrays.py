"""Plain arrays from anywhere, checked once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hidekit.core.errors import HidekitError


def as_array(values: Any) -> np.ndarray:
    """A tensor on any device and in any precision, an array, a data frame or a list."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    return np.asarray(values)


def as_features(values: Any, name: str) -> np.ndarray:
    """[N, d], with any further axes flattened."""
    array = as_array(values)
    if array.ndim < 2 or not array.size or array.dtype.kind not in "biuf":
        raise HidekitError(f"{name} must be numbers, one row per image, not shape {array.shape}.")
    if not np.isfinite(array).all():
        raise HidekitError(f"{name} has values that are not finite.")
    return array.reshape(len(array), -1)


def check_same_length(**arrays: np.ndarray) -> None:
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(array)}" for name, array in arrays.items())
        raise HidekitError(f"One row per image is needed, but {lengths}.")
