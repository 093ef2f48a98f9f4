"""Time the ablation panel over a complete bank, from a control's change to the kernel's answer."""

import argparse
from statistics import median
from time import perf_counter

import hidekit
from hidekit.widgets import AblationPanel

STEPS = (
    "Opening the panel",
    "Its fitting ahead, while it is left alone",
    "A new readout's final accuracy",
    "Its whole curve",
    "A setting seen before",
    "A whole curve, if asked for the moment that the panel opens",
)


def change(panel: AblationPanel, **values: str) -> tuple[float, float]:
    """Seconds until the final accuracy shows, and until the whole view does."""
    shown: list[float] = []
    panel._summary.observe(lambda new: new["new"] and shown.append(perf_counter()), "value")
    started = perf_counter()
    for name, value in values.items():
        panel.controls[name].value = value
    panel.wait()
    return shown[0] - started, perf_counter() - started


def main(scale: str) -> None:
    run = hidekit.run(scale)
    run.fill_bank()
    toggles = [{"router": router} for router in ("keys", "lda", "true")]
    toggles += [{"head": head} for head in ("trained", "per-task", "lda")]
    toggles += [{"statistics": kind} for kind in ("variance", "centroids")]
    rows: dict[str, list[float]] = {name: [] for name in STEPS}
    for toggle in toggles:
        hurried = AblationPanel(hidekit.load(run.folder))
        at_once = change(hurried, **toggle)[1]
        hurried._pending = []  # It stops working ahead.
        hurried._worker.shutdown()
        # Each toggle gets a new panel on a newly opened run, so that no earlier one helps it.
        started, opened = perf_counter(), hidekit.load(run.folder)
        panel = AblationPanel(opened)
        opening = perf_counter() - started
        panel._worker.submit(lambda: None).result()
        ahead = perf_counter() - started - opening
        first, whole = change(panel, **toggle)
        change(panel, **{name: getattr(run.config, name) for name in toggle})
        again = change(panel, **toggle)[1]
        panel._pending = []
        panel._worker.shutdown()
        for name, seconds in zip(
            STEPS, (opening, ahead, first, whole, again, at_once), strict=True
        ):
            rows[name].append(seconds)
        assert "backbone" not in vars(opened._model.bank), "the backbone was loaded"
        print(f"{toggle}: {first:.2f} s, then {whole:.2f} s", flush=True)
    print("\n| | Median | Slowest |\n|---|--:|--:|")
    for name, seconds in rows.items():
        print(f"| {name} | {median(seconds):.3f} s | {max(seconds):.3f} s |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", default="laptop")
    main(parser.parse_args().scale)
