"""Test images one at a time: how each was routed and labelled, and where the model looked."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from hidekit.methods.base import Prediction
from hidekit.probes.access import index_of, trace, view
from hidekit.probes.attention import class_token_map
from hidekit.probes.hierarchy import task_logits
from hidekit.runs.run import Run


@dataclass(frozen=True)
class Inspection:
    """One test image. Tasks count from 1."""

    pixels: np.ndarray  # [size, size, 3], as the backbone sees it
    label: str
    task: int
    predicted: str
    routed: int
    task_probabilities: pd.DataFrame  # task, probability
    top_classes: pd.DataFrame  # prompt, rank, class, probability
    attention: dict[str, np.ndarray]  # The class token's map, without and with the routed prompt


def predictions(run: Run) -> pd.DataFrame:
    """Each test image's `label`, `task`, `predicted` label and `routed` task, by image number."""
    test = run._stream.test
    prediction = run._conclude(run._model.predict(test.images, test.tasks), test.tasks)
    names = np.array(run._stream.classes, dtype=object)
    return pd.DataFrame(
        {
            "label": names[test.labels.numpy()],
            "task": test.tasks.numpy() + 1,
            "predicted": names[prediction.logits.argmax(1).numpy()],
            "routed": prediction.tasks.numpy() + 1,
        }
    ).rename_axis("image")


def inspect_image(run: Run, image: int, *, block: int | None = None, top: int = 3) -> Inspection:
    """Test image number `image`, with attention maps from `block` (by default the last)."""
    model, test = view(run)
    row, count = index_of("image", image, len(test), first=0), len(model.prompts)
    images, every = [test.images[row]], torch.arange(count)
    routing = task_logits(model, images, test.tasks[row : row + 1])[0].softmax(0)
    routed = int(routing.argmax())
    features = model.bank.instructed(images * count, model.prompts, every)
    each = run._conclude(Prediction(model.readout.class_logits(features, every), every), every)
    ranked = each.logits.softmax(1).topk(min(top, len(run.classes)))
    rows = [
        (prompt + 1, rank, run.classes[label], float(ranked.values[prompt, rank - 1]))
        for prompt in range(count)
        for rank, label in enumerate(ranked.indices[prompt].tolist(), 1)
    ]
    backbone = model.bank.backbone
    depth = index_of("block", backbone.depth if block is None else block, backbone.depth)
    patches = backbone.vit.patch_embed.num_patches
    return Inspection(
        pixels=images[0].pixels(backbone.image_size).permute(1, 2, 0).numpy(),
        label=run._stream.classes[int(test.labels[row])],
        task=int(test.tasks[row]) + 1,
        predicted=run.classes[int(ranked.indices[routed, 0])],
        routed=routed + 1,
        task_probabilities=pd.DataFrame(
            {"task": every.numpy() + 1, "probability": routing.numpy()}
        ),
        top_classes=pd.DataFrame(rows, columns=["prompt", "rank", "class", "probability"]),
        attention={
            name: class_token_map(trace(model, images, task).attention[depth], patches)[0]
            for name, task in (("no prompt", None), (f"prompt {routed + 1}", routed))
        },
    )
