"""Probes of why a method works. Each works on a run, and has a form for plain arrays."""

from hidekit.probes.attention import class_token_map, prefix_mass, prompt_attention
from hidekit.probes.embedding import embed, embeddings, separation
from hidekit.probes.hierarchy import decompose, decomposition
from hidekit.probes.inspection import inspect_image, predictions
from hidekit.probes.routing import task_confusion, task_identity
from hidekit.probes.similarity import cka, cka_by_block, cka_by_task

__all__ = [
    "cka",
    "cka_by_block",
    "cka_by_task",
    "class_token_map",
    "decompose",
    "decomposition",
    "embed",
    "embeddings",
    "inspect_image",
    "predictions",
    "prefix_mass",
    "prompt_attention",
    "separation",
    "task_confusion",
    "task_identity",
]
