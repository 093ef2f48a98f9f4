"""APG's five losses, named as in the supplement's Table A5. Each is a mean over its batch.

L_cls  = CE(head(f), y)           on the task's images, over all seen classes
L_conC = CE(head(f̃), y)           on features f̃ drawn from the knowledge pool
L_conA = |APG(ṽ) − p̄_y|           on queries ṽ drawn from it; p̄_y is the class's mean prompt
L_attn = CE(scores, y)            of an image's query on the candidates, in every head
L_tri  = softplus(d⁺ − d⁻)        on the prompts of both batches
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.core.tensors import State
from hidekit.methods.apg.knowledge import Recalled
from hidekit.methods.apg.network import generate, proxy_logits


class Seen(NamedTuple):
    """A batch of the current task's images."""

    queries: Tensor  # The class token below the generator: [B, width]
    labels: Tensor  # Among all seen classes: [B]
    targets: Tensor  # The same, or after mixing and smoothing a distribution: [B, classes]
    finish: Callable[[Tensor | None], Tensor]  # Their features, given their prompts


def losses(
    state: State,
    wanted: Collection[str],
    seen: Seen | None,
    recalled: Recalled | None,
    random: torch.Generator | None = None,
) -> dict[str, Tensor]:
    """Those of the `wanted` losses that the given batches allow."""
    terms: dict[str, Tensor] = {}
    prompts: list[Tensor] = []
    labels: list[Tensor] = []
    if seen is not None:
        made = generate(state, seen.queries, random) if "candidates" in state else None
        if "cls" in wanted:
            features = seen.finish(made.prompts if made else None)
            terms["cls"] = F.cross_entropy(proxy_logits(state, features), seen.targets)
        if made and "attn" in wanted:
            each_head = seen.labels[:, None].expand(-1, made.scores.shape[1])
            terms["attn"] = F.cross_entropy(made.scores.mT, each_head)
        prompts, labels = ([made.prompts], [seen.labels]) if made else ([], [])
    if recalled is not None and "conc" in wanted:
        terms["conc"] = F.cross_entropy(proxy_logits(state, recalled.features), recalled.labels)
    if recalled is not None and ("cona" in wanted or "tri" in wanted):
        again = generate(state, recalled.queries, random).prompts
        prompts, labels = [*prompts, again], [*labels, recalled.labels]
        if "cona" in wanted:
            terms["cona"] = F.l1_loss(again, recalled.centroids)
    if "tri" in wanted:
        terms["tri"] = triplet(torch.cat(prompts).flatten(1), torch.cat(labels))
    return terms


def triplet(prompts: Tensor, labels: Tensor) -> Tensor:
    """softplus(d⁺ − d⁻), with each anchor's farthest fellow and its nearest stranger.

    It needs no margin. An anchor that lacks either counts for nothing.
    """
    squares = prompts.square().sum(1)
    distances = (squares[:, None] + squares - 2 * prompts @ prompts.T).clamp(min=1e-12).sqrt()
    same = labels[:, None] == labels
    valid = (same.sum(1) > 1) & ~same.all(1)
    farthest = (distances * same).amax(1)
    nearest = distances.masked_fill(same, torch.inf).amin(1)
    each = F.softplus((farthest - nearest).where(valid, -torch.inf))
    return each.sum() / valid.sum().clamp(min=1)
