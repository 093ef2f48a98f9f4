"""Centred kernel alignment (CKA; Kornblith et al., 2019) in bounded memory."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist

from hidekit.core.errors import HidekitError, check_choice
from hidekit.probes.access import check_class_token, features_by_task, probe, traces, view
from hidekit.probes.arrays import as_features, check_same_length
from hidekit.runs.run import Run

_MEDIAN_ROWS = 2048  # The RBF bandwidth is estimated from at most this many, evenly spaced.


def cka(
    x: Any, y: Any, *, kernel: str = "linear", unbiased: bool = False, batch_size: int = 1024
) -> float:
    """The similarity of two representations, [N, d] and [N, d'], of the same images.

    It is the exact value over all N images: `batch_size` bounds memory and changes nothing else.
    The RBF bandwidth is the median distance between distinct points.
    """
    check_choice("kernel", kernel, ("linear", "rbf"))
    x, y = as_features(x, "x"), as_features(y, "y")
    check_same_length(x=x, y=y)
    n, least = len(x), 4 if unbiased else 2
    if n < least:
        raise HidekitError(f"This CKA needs at least {least} images, not {n}.")
    if batch_size < 1:
        raise HidekitError(f"batch_size must be above 0, not {batch_size}.")
    pair = _standardise(x, "x"), _standardise(y, "y")
    sums = _linear_sums if kernel == "linear" else _rbf_sums
    products, rows, diagonals = sums(pair, batch_size)
    rounding = 1e-10 * products.diagonal()
    if unbiased:  # Song et al. (2012): each image's similarity to itself is left out.
        products, rows = products - diagonals @ diagonals.T, rows - diagonals
    totals = rows.sum(1)
    first, second = (n - 2, (n - 1) * (n - 2)) if unbiased else (n, n * n)
    hsic = products - 2 * rows @ rows.T / first + np.outer(totals, totals) / second
    if (hsic.diagonal() <= rounding).any():
        raise HidekitError("CKA is undefined here: too few of the images differ.")
    return float(hsic[0, 1] / np.sqrt(hsic[0, 0] * hsic[1, 1]))


def _standardise(features: np.ndarray, name: str) -> np.ndarray:
    """CKA ignores shift and scale, so remove both before they can cost precision."""
    if (features == features[0]).all():
        raise HidekitError(f"CKA is undefined here: {name} is the same for every image.")
    centred = features - features.mean(0, dtype=np.float64)
    return centred / np.abs(centred).max()


# For kernel matrices K and L: their inner products [2, 2], row sums [2, N] and diagonals [2, N].
Sums = tuple[np.ndarray, np.ndarray, np.ndarray]


def _blocks(length: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))


def _linear_sums(pair: tuple[np.ndarray, np.ndarray], batch_size: int) -> Sums:
    n = len(pair[0])
    if n < max(features.shape[1] for features in pair):  # Few images of many features.
        return _tiled_sums(n, batch_size, lambda i, j: [a[i] @ a[j].T for a in pair])
    products = [
        [np.square(sum(a[i].T @ b[i] for i in _blocks(n, batch_size))).sum() for b in pair]
        for a in pair
    ]
    return np.array(products), np.zeros((2, n)), np.stack([np.square(a).sum(1) for a in pair])


def _rbf_sums(pair: tuple[np.ndarray, np.ndarray], batch_size: int) -> Sums:
    scaled = [features / _bandwidth(features) for features in pair]
    halves = [np.square(features).sum(1) / 2 for features in scaled]

    def tiles(i: slice, j: slice) -> list[np.ndarray]:
        return [
            np.exp(np.minimum(a[i] @ a[j].T - half[i, None] - half[j], 0))
            for a, half in zip(scaled, halves, strict=True)
        ]

    return _tiled_sums(len(pair[0]), batch_size, tiles)


def _bandwidth(features: np.ndarray) -> float:
    distances = pdist(features[:: -(-len(features) // _MEDIAN_ROWS)])
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0


def _tiled_sums(n: int, size: int, tiles: Callable[[slice, slice], list[np.ndarray]]) -> Sums:
    products, rows, diagonals = np.zeros((2, 2)), np.zeros((2, n)), np.zeros((2, n))
    for i in _blocks(n, size):
        for j in _blocks(n, size):
            both = np.stack(tiles(i, j))
            products += both.reshape(2, -1) @ both.reshape(2, -1).T
            rows[:, i] += both.sum(2)
            if i == j:
                diagonals[:, i] = both.diagonal(axis1=1, axis2=2)
    return products, rows, diagonals


@probe
def cka_by_task(run: Run, **options: Any) -> pd.DataFrame:
    """CKA between each task's frozen test features and the method's, under its own prompt."""
    values = [cka(plain, instructed, **options) for plain, instructed, _ in features_by_task(run)]
    return pd.DataFrame({"task": range(1, len(values) + 1), "cka": values})


@probe
def cka_by_block(run: Run, images_per_task: int = 50, **options: Any) -> pd.DataFrame:
    """The same for each block's class token. The bank lacks those, so this runs the backbone."""
    check_class_token(view(run)[0])
    rows = []
    with_and_without = traces(
        run, images_per_task, lambda t: [*t.class_token.values()], (True, False)
    )
    for task, (instructed, plain) in enumerate(with_and_without, 1):
        for block, pair in enumerate(zip(plain, instructed, strict=True), 1):
            rows.append((task, block, cka(*pair, **options)))
    return pd.DataFrame(rows, columns=["task", "block", "cka"])
