"""APG's generator and head, as functions of named tensors."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.core.tensors import State
from hidekit.methods.heads import uniform
from hidekit.methods.trainer import dropout

HEADS, PROXIES, _DROPOUT = 4, 10, 0.1
GENERATOR = "generator."


class Generated(NamedTuple):
    prompts: Tensor  # [B, n, width]
    scores: Tensor  # Each group's and head's scores for the candidates: [B, n · heads, classes]


def new_generator(width: int, prompts: int, random: torch.Generator) -> State:
    outputs = dict.fromkeys(("in1", "in2", "mix", "out1", "out2"), width)
    outputs |= dict.fromkeys(("query", "key", "value"), prompts * width)
    state = {"norm.weight": torch.ones(width), "norm.bias": torch.zeros(width)}
    for name, size in outputs.items():
        state[f"{name}.weight"] = uniform(size, width, random=random) / width**0.5
        state[f"{name}.bias"] = uniform(size, random=random) / width**0.5
    return {GENERATOR + name: tensor for name, tensor in state.items()}


def new_candidates(classes: int, width: int, first: bool, random: torch.Generator) -> Tensor:
    if first:
        return 0.02 * torch.randn(classes, width, generator=random)
    return torch.rand(classes, width, generator=random)


def new_head(classes: int, width: int, random: torch.Generator) -> State:
    """Near zero, with just enough noise for a class's proxies to part."""
    proxies = 1e-3 * torch.randn(classes, PROXIES, width, generator=random)
    return {"proxies": proxies, "proxy_bias": torch.zeros(classes, PROXIES)}


def generate(state: State, queries: Tensor, random: torch.Generator | None = None) -> Generated:
    """Each query [B, width] attends to itself and to the candidates. Dropout needs `random`."""

    def pair(name: str) -> tuple[Tensor, Tensor]:
        return state[f"{GENERATOR}{name}.weight"], state[f"{GENERATOR}{name}.bias"]

    def project(name: str, x: Tensor) -> Tensor:
        x = dropout(F.gelu(F.linear(x, *pair(f"{name}1"))), _DROPOUT, random)
        return dropout(F.linear(x, *pair(f"{name}2")), _DROPOUT, random)

    def heads(name: str, x: Tensor) -> Tensor:
        return F.linear(x, *pair(name)).unflatten(1, (-1, width // HEADS))  # [rows, n · heads, e]

    width, candidates = queries.shape[1], state["candidates"]
    z, scale = F.layer_norm(project("in", queries), [width], *pair("norm")), (HEADS / width) ** 0.5
    q = heads("query", z) * scale
    scores = torch.einsum("bhe,che->bhc", q, heads("key", candidates))
    weights = torch.cat([(q * heads("key", z)).sum(2, keepdim=True), scores], dim=2).softmax(2)
    mixed = weights[..., :1] * heads("value", z)
    mixed = mixed + torch.einsum("bhc,che->bhe", weights[..., 1:], heads("value", candidates))
    groups = (mixed * scale).reshape(len(queries), -1, width)  # Scaled twice, as released.
    return Generated(project("out", F.linear(groups, *pair("mix"))), scores)


def proxy_logits(state: State, features: Tensor) -> Tensor:
    """A class's logit is the mean of its proxies' outputs, weighted by their softmax."""
    weight, bias = state["proxies"].flatten(0, 1), state["proxy_bias"].flatten()
    outputs = F.linear(features, weight.to(features), bias.to(features))
    outputs = outputs.unflatten(1, (-1, PROXIES))
    return (outputs.softmax(2) * outputs).sum(2)
