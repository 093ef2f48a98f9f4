"""The prompts that APG generates."""

import pandas as pd
import torch

from hidekit.data.stream import class_ranges
from hidekit.errors import HidekitError
from hidekit.methods.apg.method import APG, STAGES_KEPT
from hidekit.probes.embedding import embedded
from hidekit.runs.run import Run

_CLASSES, _IMAGES = 10, 20


def generated_prompts(run: Run, *, method: str = "tsne", seed: int = 0) -> pd.DataFrame:
    """Test images' prompts after each of the last four tasks, embedded as `embeddings` does.

    It takes about ten classes, the first of each task, and at most 20 images of each.
    """
    model, stream, tasks = run._model, run._stream, run.config.tasks
    if not isinstance(model, APG) or not run.config.generated_prompts:
        raise HidekitError("This needs a run of apg that has a generator.")
    each, frames = max(1, _CLASSES // tasks), []
    for stage in range(tasks)[-STAGES_KEPT:]:
        chosen = [
            c for labels in class_ranges(stream.task_sizes)[: stage + 1] for c in labels[:each]
        ]
        rows = torch.cat([(stream.test.labels == c).nonzero()[:_IMAGES, 0] for c in chosen])
        prompts = model.generated([stream.test.images[row] for row in rows.tolist()], stage)
        names = [stream.classes[label] for label in stream.test.labels[rows].tolist()]
        frames.append(embedded(f"after task {stage + 1}", prompts, names, method, seed))
    return pd.concat(frames, ignore_index=True)
