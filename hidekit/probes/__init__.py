"""Probes of why a method works. Each works on a run, and most have a form for plain arrays."""

from hidekit.probes.attention import class_token_map, prefix_mass, prompt_attention
from hidekit.probes.audit import batch_dependence
from hidekit.probes.borrowing import leakage
from hidekit.probes.cost import module_cost
from hidekit.probes.embedding import embed, embeddings, separation
from hidekit.probes.generated import generated_prompts
from hidekit.probes.hierarchy import decompose, decomposition
from hidekit.probes.inspection import inspect_image, predictions
from hidekit.probes.pools import component_attention, old_prompt_attention, prompt_selection
from hidekit.probes.routing import task_confusion, task_identity
from hidekit.probes.similarity import cka, cka_by_block, cka_by_task

__all__ = [
    "batch_dependence",
    "cka",
    "cka_by_block",
    "cka_by_task",
    "class_token_map",
    "component_attention",
    "decompose",
    "decomposition",
    "embed",
    "embeddings",
    "generated_prompts",
    "inspect_image",
    "leakage",
    "module_cost",
    "old_prompt_attention",
    "predictions",
    "prefix_mass",
    "prompt_attention",
    "prompt_selection",
    "separation",
    "task_confusion",
    "task_identity",
]
