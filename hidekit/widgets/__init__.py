"""Widgets for a notebook. Each is one call on runs."""

from hidekit.widgets.ablation import AblationPanel
from hidekit.widgets.comparison import MethodComparison
from hidekit.widgets.explorer import EmbeddingExplorer
from hidekit.widgets.inspector import ImageInspector
from hidekit.widgets.losses import LossPanel
from hidekit.widgets.old_prompts import OldPromptAttention

__all__ = [
    "AblationPanel",
    "EmbeddingExplorer",
    "ImageInspector",
    "LossPanel",
    "MethodComparison",
    "OldPromptAttention",
]
