"""Test images one at a time: how each was routed and labelled, and where the model looked."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from hidekit.methods.base import Prediction
from hidekit.methods.hide.prompts import TaskPrompts
from hidekit.probes.access import check_class_token, index_of, live, trace, view
from hidekit.probes.attention import class_token_map
from hidekit.probes.hierarchy import task_logits
from hidekit.runs.run import Run
from hidekit.runs.scoring import conclude, predict


@dataclass(frozen=True)
class Inspection:
    """One test image. Tasks count from 1."""

    pixels: np.ndarray  # [size, size, 3], as the backbone sees it
    label: str
    task: int
    predicted: str
    routed: int
    block: int
    task_probabilities: pd.DataFrame  # task, probability
    top_classes: pd.DataFrame  # prompt, rank, class, probability
    attention: dict[str, np.ndarray]  # The class token's map, without and with the routed prompt


def predictions(run: Run, details: bool = False) -> pd.DataFrame:
    """Each test image's `label`, `task`, `predicted` label and `routed` task.

    The `details` are its `confidence` and its `path`.
    """
    model, test = view(run)
    prediction = predict(model, test.images, test.tasks)
    names = np.array(run._stream.classes, dtype=object)
    columns = {
        "label": names[test.labels.numpy()],
        "task": test.tasks.numpy() + 1,
        "predicted": names[prediction.logits.argmax(1).numpy()],
        "routed": prediction.tasks.numpy() + 1,
    }
    table = pd.DataFrame(columns).rename_axis("image")
    if details:
        table["confidence"] = prediction.logits.softmax(1).amax(1).numpy()
        table["path"] = [image.name for image in test.images]
    return table


@torch.no_grad()
def inspect_image(run: Run, image: int, *, block: int | None = None, top: int = 3) -> Inspection:
    """Test image number `image`, with attention maps from `block` (by default the last)."""
    model, test = view(run, TaskPrompts)
    check_class_token(model)
    row, count = index_of("image", image, len(test), first=0), len(model.prompts)
    images, every = [test.images[row]], torch.arange(count)
    routing = task_logits(model, images, test.tasks[row : row + 1])[0].softmax(0)
    routed = int(routing.argmax())
    features = model.bank.instructed(images * count, model.prompts, every)
    each = conclude(model, Prediction(model.class_logits(features, every), every, features), every)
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
        pixels=model.bank.pixels(images)[0].cpu().permute(1, 2, 0).numpy(),
        label=run._stream.classes[int(test.labels[row])],
        task=int(test.tasks[row]) + 1,
        predicted=run.classes[int(ranked.indices[routed, 0])],
        routed=routed + 1,
        block=depth + 1,
        task_probabilities=pd.DataFrame(
            {"task": every.numpy() + 1, "probability": routing.numpy()}
        ),
        top_classes=pd.DataFrame(rows, columns=["prompt", "rank", "class", "probability"]),
        attention={
            name: class_token_map(trace(live(model), images, task).attention[depth], patches)[0]
            for name, task in (("no prompt", None), (f"prompt {routed + 1}", routed))
        },
    )


def mistakes(run: Run, most: int = 12) -> pd.DataFrame:
    """The most confident wrong `predictions`, each with its `pixels` [96, 96, 3]."""
    wrong = predictions(run, details=True).query("label != predicted").nlargest(most, "confidence")
    images = [run._stream.test.images[row].pixels(96) for row in wrong.index]
    return wrong.assign(
        pixels=pd.Series([i.permute(1, 2, 0).numpy() for i in images], wrong.index, object)
    )
