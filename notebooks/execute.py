"""Execute notebooks in place, leaving outputs that read well without a kernel."""

import argparse
import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(file: Path) -> None:
    notebook = nbformat.read(file, 4)
    where = {"metadata": {"path": file.parent}}
    NotebookClient(
        notebook, resources=where, record_timing=False, store_widget_state=False
    ).execute()
    for cell in notebook.cells:
        for output in list(cell.get("outputs", [])):
            # A panel leaves its picture, and a progress bar nothing.
            if output.get("data", {}).pop(WIDGET, None) and "image/png" not in output.data:
                cell.outputs.remove(output)
    nbformat.write(notebook, file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="The default is every notebook.")
    parser.add_argument("--scale", default="laptop")
    arguments = parser.parse_args()
    os.environ["HIDEKIT_SCALE"] = arguments.scale
    for notebook_file in arguments.files or sorted(Path(__file__).parent.glob("*.ipynb")):
        execute(notebook_file)
