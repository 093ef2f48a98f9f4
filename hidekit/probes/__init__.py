"""Probes of why a method works. Each works on a run, and most have a form for plain arrays."""

from hidekit.probes.attention import class_token_map, prefix_mass, prompt_attention
from hidekit.probes.audit import audit_sample, batch_dependence
from hidekit.probes.borrowing import as_published, leakage
from hidekit.probes.classes import class_accuracy, class_confusion
from hidekit.probes.cost import module_cost
from hidekit.probes.embedding import (
    embed,
    embeddings,
    generated_prompts,
    separation,
    separation_by_class,
    separation_by_task,
)
from hidekit.probes.hierarchy import decompose, decomposition
from hidekit.probes.inspection import inspect_image, mistakes, predictions
from hidekit.probes.pools import component_attention, old_prompt_attention, prompt_selection
from hidekit.probes.resources import resources
from hidekit.probes.routing import task_confusion, task_identity
from hidekit.probes.similarity import cka, cka_by_block, cka_by_task

__all__ = [
    "as_published",
    "audit_sample",
    "batch_dependence",
    "cka",
    "cka_by_block",
    "cka_by_task",
    "class_accuracy",
    "class_confusion",
    "class_token_map",
    "component_attention",
    "decompose",
    "decomposition",
    "embed",
    "embeddings",
    "generated_prompts",
    "inspect_image",
    "leakage",
    "mistakes",
    "module_cost",
    "old_prompt_attention",
    "predictions",
    "prefix_mass",
    "prompt_attention",
    "prompt_selection",
    "resources",
    "separation",
    "separation_by_class",
    "separation_by_task",
    "task_confusion",
    "task_identity",
]
