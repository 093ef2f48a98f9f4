"""Two-dimensional pictures of features, and a score so that a picture is not the only evidence."""

import hashlib
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from hidekit.core import progress
from hidekit.core.errors import HidekitError, check_choice
from hidekit.data.stream import Split, class_ranges
from hidekit.methods.apg.method import APG, STAGES_KEPT
from hidekit.methods.hide.prompts import TaskPrompts
from hidekit.probes.access import features_by_task, index_of, probe, view
from hidekit.probes.arrays import as_array, as_features, check_same_length
from hidekit.runs.run import Run

MINIMUM_POINTS = 10
METHODS = {"tsne": "t-SNE", "umap": "UMAP"}
_TOO_FEW = "Separation needs at least 2 classes, and 2 images in one of them."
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
        placed = (_tsne if method == "tsne" else _umap)(points, seed)
        if lost := int((~np.isfinite(placed).all(1)).sum()):
            raise HidekitError(f"{METHODS[method]} could not place {lost} of the points.")
        _cache[key] = placed
    return _cache[key].copy()


def _tsne(points: np.ndarray, seed: int) -> np.ndarray:
    from sklearn.manifold import TSNE

    perplexity = min(30, (len(points) - 1) / 3)
    fitted = TSNE(perplexity=perplexity, metric="cosine", init="random", random_state=seed)
    with threadpool_limits(1, "openmp"):  # On a busy machine, threads mostly wait for each other.
        return fitted.fit_transform(points)


def _umap(points: np.ndarray, seed: int) -> np.ndarray:
    if "umap" not in sys.modules:
        progress.say("UMAP is compiling, which takes about a minute the first time.")
    # UMAP warns of options that are not in use. It also resets the OpenMP thread count, which torch
    # shares and on which a run's last bits depend; leaving the limit puts that back.
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1, "openmp"):
        from umap import UMAP

        neighbours = min(15, len(points) - 1)
        fitted = UMAP(neighbours, metric="cosine", init="random", random_state=seed, n_jobs=1)
        fitted.disconnection_distance = np.inf  # Or a point opposite all others would be NaN.
        return fitted.fit_transform(points)


def separation(features: Any, labels: Any) -> float:
    """The classes' mean silhouette by cosine distance, in the full space.

    It is 1 if they are far apart, 0 if they overlap, and down to −1 if images lie nearer to another
    class than to their own.
    """
    from sklearn.metrics import silhouette_score

    points, names = as_features(features, "features"), as_array(labels)
    check_same_length(features=points, labels=names)
    if not 2 <= len(np.unique(names)) < len(names):
        raise HidekitError(_TOO_FEW)
    return float(silhouette_score(points, names, metric="cosine"))


def _separation_if_any(features: Any, labels: list[Any]) -> float:
    return separation(features, labels) if 1 < len(set(labels)) < len(labels) else np.nan


@probe
def separation_by_task(run: Run) -> pd.DataFrame:
    """The separation of each task's classes, `uninstructed` and under their `own` prompt."""
    rows = []
    for task, (plain, prompted, labels) in enumerate(features_by_task(run), 1):
        scores = [_separation_if_any(features, labels.tolist()) for features in (plain, prompted)]
        rows.append((task, *scores))
    return pd.DataFrame(rows, columns=["task", "uninstructed", "own"])


@probe
@torch.no_grad()
def separation_by_class(run: Run, classes: Sequence[str | int]) -> pd.DataFrame:
    """Each of `classes`' mean silhouette among them, `uninstructed` and under its `own` prompt."""
    from sklearn.metrics import silhouette_samples

    model, test = view(run)
    test = _of_classes(run, test, classes)
    names = [run._stream.classes[label] for label in test.labels.tolist()]
    if not 2 <= len(set(names)) < len(names):
        raise HidekitError(_TOO_FEW)
    spaces = {
        "uninstructed": model._bank.uninstructed(test.images),
        "own": model.features_in_tasks(test.images, test.tasks),
    }
    scores = {
        space: silhouette_samples(as_features(features, "features"), names, metric="cosine")
        for space, features in spaces.items()
    }
    return pd.DataFrame({"class": names, **scores}).groupby("class", as_index=False).mean()


def _of_classes(run: Run, test: Split, classes: Sequence[str | int]) -> Split:
    given = [classes] if isinstance(classes, str | int) else classes
    wanted = [str(name) for name in given]
    for name in wanted:
        check_choice("class", name, run.classes)
    return test.select(torch.tensor(np.isin(run._stream.classes, wanted))[test.labels])


@probe
@torch.no_grad()
def embeddings(
    run: Run,
    task: int | None = 1,
    *,
    classes: Sequence[str | int] | None = None,
    prompt: str | int = "own",
    method: str = "tsne",
    seed: int = 0,
) -> pd.DataFrame:
    """Test images' frozen features and the method's, each embedded and with its `separation`.

    The images are those of `classes`, else of `task`, else of all tasks. `prompt` is "none",
    "own", "routed" or a task's number. With one class the separation is NaN.
    """
    model, test = view(run)
    if classes is not None:
        test = _of_classes(run, test, classes)
    elif task is not None:
        test = test.select(test.tasks == index_of("task", task, len(model.task_sizes)))
    if len(test) < MINIMUM_POINTS:
        raise HidekitError(
            f"An embedding needs at least {MINIMUM_POINTS} images, not {len(test)}; add classes."
        )
    per_task = range(1, len(model.task_sizes) + 1) if isinstance(model, TaskPrompts) else ()
    check_choice("prompt", prompt, ("none", "own", "routed", *per_task))

    spaces = {"uninstructed": model._bank.uninstructed(test.images)}
    name = f"{prompt} prompt" if isinstance(prompt, str) else f"prompt {prompt}"
    name = name if per_task else "instructed"
    if prompt == "routed":
        spaces[name] = model.prediction(test.images, test.tasks).features
    elif prompt != "none":
        which = test.tasks if prompt == "own" else torch.full_like(test.tasks, int(prompt) - 1)
        spaces[name] = model.features_in_tasks(test.images, which)

    names = [run._stream.classes[label] for label in test.labels.tolist()]
    frames = [embedded(space, features, names, method, seed) for space, features in spaces.items()]
    return pd.concat(frames, ignore_index=True)


@probe
def generated_prompts(run: Run, *, method: str = "tsne", seed: int = 0) -> pd.DataFrame:
    """APG's prompts for test images after each of the last four tasks, as `embeddings` gives them.

    It takes about ten classes, the first of each task, and at most 20 images of each.
    """
    model, test = view(run, APG)
    if not run.config.generated_prompts:
        raise HidekitError("This needs a generator, and the run has generated_prompts=0.")
    tasks, frames = class_ranges(model.task_sizes), []
    for stage in range(len(tasks))[-STAGES_KEPT:]:
        chosen = [c for labels in tasks[: stage + 1] for c in labels[: max(1, 10 // len(tasks))]]
        rows = torch.cat([(test.labels == c).nonzero()[:20, 0] for c in chosen])
        prompts = model.generated([test.images[row] for row in rows.tolist()], stage)
        names = [run._stream.classes[label] for label in test.labels[rows].tolist()]
        frames.append(embedded(f"after task {stage + 1}", prompts, names, method, seed))
    return pd.concat(frames, ignore_index=True)


def embedded(space: str, features: Any, names: list[str], method: str, seed: int) -> pd.DataFrame:
    """One panel's points."""
    x, y = embed(features, method, seed).T
    score = _separation_if_any(features, names)
    columns = {"features": space, "class": names, "x": x, "y": y, "separation": score}
    return pd.DataFrame(columns | {"method": METHODS[method]})
