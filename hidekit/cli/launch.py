"""Opening JupyterLab on the notebooks."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from hidekit.core.files import shipped, workspace
from hidekit.runs.config import configure


def copy_notebooks() -> Path:
    """The workspace's `notebooks/`, beside the `docs/` and `examples/` that they link to.

    Missing files are copied in, and none is ever overwritten.
    """
    wanted = {"notebooks": [".ipynb"], "docs": [".md", ".png", ".csv"], "examples": [".py"]}
    for name, suffixes in wanted.items():
        folder = workspace() / name
        folder.mkdir(exist_ok=True)
        for file in shipped(name).iterdir():
            if file.suffix in suffixes and not (folder / file.name).exists():
                shutil.copyfile(file, folder / file.name)
    return workspace() / "notebooks"


def open_lab(scale: str | None, options: Sequence[str]) -> None:
    """Run JupyterLab in this process, so that it receives Ctrl-C and other signals itself."""
    from jupyterlab.labapp import main

    if scale:
        os.environ["HIDEKIT_SCALE"] = configure(scale).scale
    # A kernel is started as `python`, which must be this one even if no environment is active.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    folder = copy_notebooks()
    start = f"--LabApp.default_url=/lab/tree/{folder.name}"
    main([f"--ServerApp.root_dir={folder.parent}", start, *options])
