"""Execute notebooks in place, leaving outputs that read well without a kernel.

A cell whose metadata names a `figure` first receives that figure's definition in `hidekit.study`.
"""

import argparse
import ast
import inspect
import os
import textwrap
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from hidekit.study.reproduction import DEFINITIONS

WIDGET = "application/vnd.jupyter.widget-view+json"


def definition(name: str) -> str:
    body = inspect.getsource(DEFINITIONS[name].draw).partition("-> Shown:\n")[2]
    return textwrap.dedent(body).replace("\nreturn ", "\n").strip()


def outdated(cell: nbformat.NotebookNode) -> bool:
    name = cell.metadata.get("figure")
    return bool(name) and len({ast.dump(ast.parse(s)) for s in (cell.source, definition(name))}) > 1


def execute(file: Path) -> None:
    notebook = nbformat.read(file, 4)
    for cell in filter(outdated, notebook.cells):
        cell.source = definition(cell.metadata.figure)
    where = {"metadata": {"path": file.parent}}
    client = NotebookClient(
        notebook, resources=where, record_timing=False, store_widget_state=False
    )
    client.execute()
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        # A widget leaves its picture, and a progress bar nothing.
        for output in (output for output in cell.outputs if "text" in output):
            lines = (line.rpartition("\r")[2] for line in output.text.split("\n"))
            output.text = "\n".join(line for line in lines if "elapsed, " not in line)
        cell.outputs = [
            o
            for o in cell.outputs
            if WIDGET not in o.get("data", ()) and o.get("text", "-").strip()
        ]
    file.write_text(nbformat.writes(notebook).replace(str(file.resolve().parents[1]), "…") + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="The default is every notebook.")
    parser.add_argument("--scale", default="laptop")
    arguments = parser.parse_args()
    os.environ["HIDEKIT_SCALE"] = arguments.scale
    for notebook_file in arguments.files or sorted(Path(__file__).parent.glob("*.ipynb")):
        execute(notebook_file)
