"""Two-dimensional pictures of features, and a score so that a picture is not the only evidence."""

import hashlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from hidekit.errors import HidekitError, check_choice
from hidekit.methods.sprompt import route
from hidekit.probes.access import features_by_task, index_of, view
from hidekit.probes.arrays import as_array, as_features, check_same_length
from hidekit.runs.run import Run

MINIMUM_POINTS = 10
METHODS = {"tsne": "t-SNE", "umap": "UMAP"}
_KEPT = 256
_cache: dict[tuple[Any, ...], np.ndarray] = {}


def embed(features: Any, method: str = "tsne", seed: int = 0) -> np.ndarray:
    """[N, 2] by t-SNE or UMAP, on cosine distance. The same request is answered from memory."""
    check_choice("method", method, METHODS)
    points = np.ascontiguousarray(as_features(features, "features"), dtype=np.float32)
    distinct = len(np.unique(points, axis=0))
    if distinct < MINIMUM_POINTS:
        raise HidekitError(
            f"{METHODS[method]} needs at least {MINIMUM_POINTS} distinct points, not {distinct}."
        )
    key = hashlib.sha256(points.tobytes()).digest(), points.shape, method, seed
    if key not in _cache:
        if len(_cache) >= _KEPT:
            del _cache[next(iter(_cache))]
        _cache[key] = (_tsne if method == "tsne" else _umap)(points, seed)
    return _cache[key].copy()


def _tsne(points: np.ndarray, seed: int) -> np.ndarray:
    from sklearn.manifold import TSNE

    perplexity = min(30, (len(points) - 1) / 3)
    fitted = TSNE(perplexity=perplexity, metric="cosine", init="random", random_state=seed)
    with threadpool_limits(1, "openmp"):  # On a busy machine, threads mostly wait for each other.
        return fitted.fit_transform(points)


def _umap(points: np.ndarray, seed: int) -> np.ndarray:
    # UMAP warns of options that are not in use. It also resets the OpenMP thread count, which torch
    # shares and on which a run's last bits depend; leaving the limit puts that back.
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1, "openmp"):
        from umap import UMAP

        neighbours = min(15, len(points) - 1)
        fitted = UMAP(neighbours, metric="cosine", init="random", random_state=seed, n_jobs=1)
        return fitted.fit_transform(points)


def separation(features: Any, labels: Any) -> float:
    """The classes' mean silhouette by cosine distance, in the full space: 1 is best, 0 overlaps."""
    from sklearn.metrics import silhouette_score

    points, names = as_features(features, "features"), as_array(labels)
    check_same_length(features=points, labels=names)
    if not 2 <= len(np.unique(names)) < len(names):
        raise HidekitError("Separation needs at least 2 classes, and 2 images in one of them.")
    return float(silhouette_score(points, names, metric="cosine"))


def _separation_if_any(features: Any, labels: list[Any]) -> float:
    return separation(features, labels) if 1 < len(set(labels)) < len(labels) else np.nan


def separation_by_task(run: Run) -> pd.DataFrame:
    """The separation of each task's classes, `uninstructed` and under their `own` prompt."""
    rows = [
        (task, _separation_if_any(plain, labels.tolist()), _separation_if_any(own, labels.tolist()))
        for task, (plain, own, labels) in enumerate(features_by_task(run), 1)
    ]
    return pd.DataFrame(rows, columns=["task", "uninstructed", "own"])


def embeddings(
    run: Run,
    task: int | None = 1,
    *,
    classes: Sequence[str] | None = None,
    prompt: str | int = "own",
    method: str = "tsne",
    seed: int = 0,
) -> pd.DataFrame:
    """Test images embedded without a prompt and with one, each with its `separation`.

    The images are those of `classes`, else of `task`, else of all tasks. `prompt` is "none",
    "own", "routed" or a task's number. With one class the separation is NaN.
    """
    model, test = view(run)
    if classes is not None:
        for name in classes:
            check_choice("class", name, run.classes)
        test = test.select(torch.tensor(np.isin(run._stream.classes, list(classes)))[test.labels])
    elif task is not None:
        test = test.select(test.tasks == index_of("task", task, len(model.prompts)))
    if len(test) < MINIMUM_POINTS:
        raise HidekitError(
            f"An embedding needs at least {MINIMUM_POINTS} images, not {len(test)}; add classes."
        )
    check_choice("prompt", prompt, ("none", "own", "routed", *range(1, len(model.prompts) + 1)))

    spaces = {"uninstructed": model.bank.uninstructed(test.images)}
    if prompt != "none":
        if prompt == "routed":
            which = route(model.readout, model.bank, test.images, test.tasks)
        else:
            which = test.tasks if prompt == "own" else torch.full_like(test.tasks, int(prompt) - 1)
        name = f"{prompt} prompt" if isinstance(prompt, str) else f"prompt {prompt}"
        spaces[name] = model.bank.instructed(test.images, model.prompts, which)

    names = [run._stream.classes[label] for label in test.labels.tolist()]
    frames = [embedded(space, features, names, method, seed) for space, features in spaces.items()]
    return pd.concat(frames, ignore_index=True)


def embedded(space: str, features: Any, names: list[str], method: str, seed: int) -> pd.DataFrame:
    """One panel's points."""
    x, y = embed(features, method, seed).T
    score = _separation_if_any(features, names)
    columns = {"features": space, "class": names, "x": x, "y": y, "separation": score}
    return pd.DataFrame(columns | {"method": METHODS[method]})
