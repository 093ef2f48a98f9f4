"""`hidekit lab` in a real browser, on loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

import hidekit

BROWSERS = (os.environ.get("HIDEKIT_CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
CHROMIUM = next(filter(None, map(shutil.which, BROWSERS)), None)
pytestmark = pytest.mark.skipif(
    not CHROMIUM and "CI" not in os.environ, reason="needs chromium on PATH, or HIDEKIT_CHROMIUM"
)
expect.set_options(timeout=90_000)

COUNT = """import gc

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

while gc.collect():  # Freeing one cycle can leave another.
    pass
alive = sum(Figure in type(thing).__mro__ for thing in gc.get_objects())
print("figures:", len(plt.get_fignums()), alive)"""


@pytest.fixture
def server(tmp_path):
    """The address of a JupyterLab that has no settings of the user's, and its token."""
    token, home = secrets.token_hex(16), tmp_path / "jupyter"
    folders = {f"JUPYTER_{name}_DIR": str(home / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--IdentityProvider.token={token}"),
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    settings = home / "CONFIG/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    command = [sys.executable, "-m", "hidekit", "lab", *options]
    with subprocess.Popen(command, env=os.environ | folders) as process:
        try:
            deadline = time.monotonic() + 120
            while not list(home.glob("RUNTIME/jpserver-*.html")):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            (running,) = home.glob("RUNTIME/jpserver-*.json")
            yield json.loads(running.read_text())["url"], token
        finally:
            process.terminate()


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])
        yield browser.new_page(viewport={"width": 1400, "height": 5600})
        browser.close()


def test_the_widgets_in_jupyterlab(tiny, tmp_path, server, page):
    run = hidekit.run(**tiny)
    without_tap, unregularised = run.vary(head="trained"), hidekit.run(**tiny, cr_weight=0, out="x")
    assert f"{without_tap.faa:.2f}" != f"{run.faa:.2f}"
    names = "AblationPanel", "EmbeddingExplorer", "ImageInspector"
    cells = [f"import hidekit\nrun = hidekit.run(**{tiny})"]
    cells += [f"hidekit.widgets.{name}(run)" for name in names]
    cells.append("coda = run.vary(method='coda')\nhidekit.widgets.OldPromptAttention(coda)")
    cells += ["hidekit.widgets.MethodComparison([run, coda])", COUNT]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(metadata=kernel)
    notebook.cells = list(map(nbformat.v4.new_code_cell, cells))
    nbformat.write(notebook, tmp_path / "notebooks" / "test.ipynb")

    address, token = server
    page.goto(f"{address}?token={token}")
    expect(page.get_by_text("03-ablations.ipynb")).to_be_visible()
    page.get_by_text("test.ipynb").dblclick()
    expect(page.get_by_text("| Idle")).to_be_visible()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_text("Run All Cells", exact=True).click()
    count = page.locator(".jp-Cell").last
    expect(count.locator(".jp-OutputArea-output")).to_have_text("figures: 0 0")

    panel = page.locator(".hidekit-ablation")
    faa, tap = panel.locator(".hidekit-faa"), panel.get_by_label("TAP", exact=True)
    expect(faa).to_have_text(f"{run.faa:.2f}")
    for change in range(31):
        tap.click()
        expect(faa).to_have_text(f"{(run if change % 2 else without_tap).faa:.2f}")
    expect(panel).to_contain_text("head='trained'")
    panel.get_by_role("button", name="Export").click()
    expect(panel).to_contain_text(f"Wrote {tmp_path}/figures/ablation-1.pdf")
    assert (tmp_path / "figures" / "ablation-1.pdf").read_bytes().startswith(b"%PDF")
    tap.click()
    panel.get_by_label("CR", exact=True).click()
    expect(panel).to_contain_text("needs training")
    panel.get_by_role("button", name="Train").click()
    expect(panel.locator(".hidekit-caa")).to_have_text(f"{unregularised.caa:.2f}")

    explorer = page.locator(".hidekit-explorer")
    explorer.get_by_label("Prompt").select_option(label="task 3's")
    score = hidekit.probes.embeddings(run, prompt=3)["separation"].iloc[-1]
    expect(explorer).to_contain_text(f"prompt 3 {score:.2f}")

    inspector = page.locator(".hidekit-inspector")
    mistakes = hidekit.probes.predictions(run).query("label != predicted").index
    inspector.get_by_role("checkbox").click()
    expect(inspector).to_contain_text(f"Image {mistakes[0]} is")
    inspector.get_by_role("button", name="Next").click()
    expect(inspector).to_contain_text(f"Image {mistakes[1]} is")
    inspector.get_by_role("checkbox").click()
    inspector.locator(".widget-readout").fill("31")
    page.keyboard.press("Enter")
    expect(inspector).to_contain_text("Image 31 is")

    old = page.locator(".hidekit-old-prompts")
    old.get_by_label("Block").select_option(label="2")
    expect(old).to_contain_text("block=2")

    comparison = page.locator(".hidekit-comparison")
    comparison.get_by_label("HiDe-Prompt").click()
    expect(comparison).to_contain_text(f"with vit, at {run.vary(method='coda').faa:.2f}")

    for index in range(1, 6):
        cell = page.locator(".jp-Cell").nth(index)
        expect(cell.locator("img:visible")).to_have_count(1)
        expect(cell.locator("img.widget-image")).to_have_js_property("naturalWidth", 1100)
    count.locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    expect(count.locator(".jp-InputPrompt")).to_have_text("[8]:")
    expect(count.locator(".jp-OutputArea-output")).to_have_text("figures: 0 0")
    page.screenshot(path=tmp_path / "live.png")

    page.keyboard.press("Control+s")
    expect(page.get_by_text("Saving completed")).to_be_visible()
    page.get_by_role("menuitem", name="Kernel", exact=True).click()
    page.get_by_text("Shut Down Kernel", exact=True).click()
    expect(page.get_by_text("No Kernel").first).to_be_visible()
    page.goto(f"{address}lab/tree/notebooks/test.ipynb?reset")
    expect(page.get_by_text("Error displaying widget")).to_have_count(5)
    expect(page.locator(".jp-OutputArea img:visible")).to_have_count(5)
    shown = page.locator(".jp-Notebook").inner_text()
    assert "Error displaying" not in shown
    assert "Image 31 is" in shown
    page.screenshot(path=tmp_path / "reopened.png")
