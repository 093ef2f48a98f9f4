"""Widgets for a notebook. Each is one call on a run."""

from hidekit.widgets.ablation import AblationPanel
from hidekit.widgets.explorer import EmbeddingExplorer
from hidekit.widgets.inspector import ImageInspector

__all__ = ["AblationPanel", "EmbeddingExplorer", "ImageInspector"]
