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
# To whoever opens a stored output, its runs were not "made here".
STARTUP = "import hidekit.runs.records as _records; _records.HERE = 'that came with hidekit'"


def definition(name: str) -> str:
    """The body of the figure's definition, as a cell that shows it."""
    source = inspect.getsource(DEFINITIONS[name].declare)
    body = textwrap.dedent(source.partition("-> Figure:\n")[2]).strip()
    body = body.replace("def draw(results: pd.DataFrame) -> Drawn:", "\ndef draw(results):")
    return body.replace("return Figure(grid, draw)", f'\nstudy.draw("{name}", grid, draw)')


def outdated(cell: nbformat.NotebookNode) -> bool:
    name = cell.metadata.get("figure")
    if not name:
        return False
    return ast.dump(ast.parse(cell.source)) != ast.dump(ast.parse(definition(name)))


def execute(file: Path) -> None:
    notebook = nbformat.read(file, 4)
    for cell in filter(outdated, notebook.cells):
        cell.source = definition(cell.metadata.figure)
    NotebookClient(
        notebook,
        resources={"metadata": {"path": file.parent}},
        extra_arguments=[f"--IPKernelApp.exec_lines={STARTUP}"],
        record_timing=False,
        store_widget_state=False,
    ).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = lasting(cell.outputs)
    file.write_text(nbformat.writes(notebook).replace(str(file.resolve().parents[1]), "…") + "\n")


def lasting(outputs: list[nbformat.NotebookNode]) -> list[nbformat.NotebookNode]:
    """A widget leaves its picture, and a progress bar nothing."""
    kept = []
    for output in outputs:
        if "text" in output:
            lines = (line.rpartition("\r")[2] for line in output.text.split("\n"))
            output.text = "\n".join(line for line in lines if "elapsed, " not in line)
        if WIDGET not in output.get("data", ()) and output.get("text", "-").strip():
            kept.append(output)
    return kept


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="The default is every notebook.")
    parser.add_argument("--scale", help="The default is each notebook's own.")
    arguments = parser.parse_args()
    os.environ.pop("HIDEKIT_SCALE", None)
    if arguments.scale:
        os.environ["HIDEKIT_SCALE"] = arguments.scale
    for notebook_file in arguments.files or sorted(Path(__file__).parent.glob("*.ipynb")):
        execute(notebook_file)
