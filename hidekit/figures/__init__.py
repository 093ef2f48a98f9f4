"""Figures and tables for a paper.

A `*_plot` function, like `comparison`, returns a whole figure that carries its data and runs to
`export`. The functions that take an `ax` draw one panel of a figure of your own.
"""

from hidekit.figures.accuracy import accuracy_curve, accuracy_frame, accuracy_matrix, comparison
from hidekit.figures.audit import leakage_plot
from hidekit.figures.components import confusion_matrix, decomposition_plot
from hidekit.figures.inspection import inspection_plot
from hidekit.figures.methods import methods_plot, results_frame
from hidekit.figures.pools import component_plot, old_prompt_plot, selection_plot
from hidekit.figures.representations import (
    attention_plot,
    cka_lines,
    cka_plot,
    embedding_plot,
    embedding_scatter,
)
from hidekit.figures.saving import export
from hidekit.figures.style import paper_style
from hidekit.figures.tables import Table
from hidekit.files import figures_folder as folder

__all__ = [
    "Table",
    "accuracy_curve",
    "accuracy_frame",
    "accuracy_matrix",
    "attention_plot",
    "cka_lines",
    "cka_plot",
    "comparison",
    "component_plot",
    "confusion_matrix",
    "decomposition_plot",
    "embedding_plot",
    "embedding_scatter",
    "export",
    "folder",
    "inspection_plot",
    "leakage_plot",
    "methods_plot",
    "old_prompt_plot",
    "paper_style",
    "results_frame",
    "selection_plot",
]
