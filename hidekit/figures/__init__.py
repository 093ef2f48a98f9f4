"""Figures and tables for a paper. They draw data frames and records, and run no model.

A `*_plot` function, like `comparison`, returns a whole figure that carries its data and runs to
`export`, and `finish` makes one of any that seaborn drew. The functions that take an `ax` draw one
panel of a figure of your own.
"""

from hidekit.core.files import figures_folder as folder
from hidekit.figures.accuracy import (
    accuracy_curve,
    accuracy_frame,
    accuracy_matrix,
    comparison,
    confusion_matrix,
    methods_plot,
    results_frame,
)
from hidekit.figures.canvas import finish, new_plot
from hidekit.figures.citations import bibtex
from hidekit.figures.inspection import gallery, inspection_plot
from hidekit.figures.intervals import difference_plot, differences, dot_plot, dots, estimates
from hidekit.figures.prompts import (
    attention_plot,
    component_plot,
    decomposition_plot,
    leakage_plot,
    old_prompt_plot,
    selection_plot,
)
from hidekit.figures.report import cost_table, results_table
from hidekit.figures.representations import cka_lines, cka_plot, embedding_plot, embedding_scatter
from hidekit.figures.saving import export
from hidekit.figures.style import palette, paper_style, use_paper_style
from hidekit.figures.tables import Bold, Table, TextTable
from hidekit.runs.records import title

__all__ = [
    "Bold",
    "Table",
    "TextTable",
    "accuracy_curve",
    "accuracy_frame",
    "accuracy_matrix",
    "attention_plot",
    "bibtex",
    "cka_lines",
    "cka_plot",
    "comparison",
    "component_plot",
    "confusion_matrix",
    "cost_table",
    "decomposition_plot",
    "difference_plot",
    "differences",
    "dot_plot",
    "dots",
    "embedding_plot",
    "embedding_scatter",
    "estimates",
    "export",
    "finish",
    "folder",
    "gallery",
    "inspection_plot",
    "leakage_plot",
    "methods_plot",
    "new_plot",
    "old_prompt_plot",
    "palette",
    "paper_style",
    "results_frame",
    "results_table",
    "selection_plot",
    "title",
    "use_paper_style",
]
