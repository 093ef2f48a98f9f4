"""The command line: a thin layer over the Python API."""

import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import hidekit
from hidekit.core import files
from hidekit.core.errors import HidekitError, check_choice, listing

app = typer.Typer(
    help="Prompt-based continual learning with a frozen vision transformer.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Scale = Annotated[
    str | None,
    typer.Option(help="demo, laptop, overnight or paper. Default: $HIDEKIT_SCALE, or demo."),
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting, such as epochs=5. Repeatable."),
]
Runs = Annotated[Path | None, typer.Option(help="The folder that holds runs. Default: runs/.")]
Figures = Annotated[Path | None, typer.Option(help="Where figures go. Default: figures/.")]
Place = Annotated[str, typer.Option(help="here, gpus (a worker on each local GPU) or slurm.")]
Slurm = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="Such as partition=gpu or time=600. Repeatable."),
]
Axis = Annotated[str | None, typer.Option(metavar="A,B,...")]
Moved = Annotated[Path | None, typer.Option(help="Its new place, if it has moved.")]
WholeGrid = Annotated[
    bool, typer.Option("--whole-grid", help="Include the cells that a small scale leaves out.")
]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", help="A TOML file of settings. Flags overrule it.")
]
UsersClass = Annotated[
    str | None,
    typer.Option("--method", metavar="MODULE:CLASS", help="For a run of a class of your own."),
]
Venue = Annotated[str, typer.Option(help="neurips, iclr, icml, cvpr, aaai or ieee.")]


@app.command()
def run(
    scale: Scale = None,
    method: Annotated[
        str | None,
        typer.Option(help="Default: hide. Any wrong name lists them all. Yours is module:Class."),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(help="A name such as digits, cifar100 or imagenet-r, a folder or a zip."),
    ] = None,
    backbone: Annotated[
        str | None, typer.Option(help="A name such as dinov2-small or sup-21k, a hub id or a path.")
    ] = None,
    tasks: Annotated[str | None, typer.Option(metavar="N", help="The number of tasks.")] = None,
    protocol: Annotated[
        str | None, typer.Option(help="Such as B50-T10: 50 classes first, then 10 more tasks.")
    ] = None,
    seed: Annotated[str | None, typer.Option(metavar="N", help="Also orders the classes.")] = None,
    changes: Changes = None,
    config: ConfigFile = None,
    write_config: Annotated[
        Path | None, typer.Option(help="Write the run's settings to this TOML file.")
    ] = None,
    tensorboard: Annotated[
        Path | None, typer.Option(help="Write losses and metrics under this folder.")
    ] = None,
    resume: Annotated[
        Path | None, typer.Option(help="A stopped run of a class of yours that has no version.")
    ] = None,
    out: Runs = None,
    as_json: Json = False,
) -> None:
    """Learn a stream of tasks, or resume or show the stored run that does."""
    flags = {"method": method, "data": data, "backbone": backbone, "tasks": tasks, "seed": seed}
    settings = _over_file(config, _given(changes, scale=scale, protocol=protocol, **flags))
    callback = hidekit.TensorBoard(tensorboard) if tensorboard else None
    result = hidekit.run(**_checked(settings), out=out, resume=resume, callback=callback)
    if write_config:
        result.write_config(write_config)
    _report(result, as_json)


@app.command()
def learn(
    run_dir: Annotated[Path, typer.Argument(help="A finished run's folder. It stays as it is.")],
    folder: Annotated[Path, typer.Argument(help="A folder or zip of new classes.")],
    tasks: Annotated[str | None, typer.Option(metavar="N", help="Default: 1.")] = None,
    changes: Changes = None,
    out: Annotated[Path | None, typer.Option(help="Default: beside the run.")] = None,
    backbone: Moved = None,
    method: UsersClass = None,
    as_json: Json = False,
) -> None:
    """Add classes to a stored run's model, as a new run. No earlier image is needed."""
    earlier = _load(run_dir, method, backbone=backbone)
    _report(earlier.learn(folder, out=out, **_settings(changes, tasks=tasks)), as_json)


@app.command()
def runs(
    out: Runs = None,
    drop_caches: Annotated[
        bool, typer.Option("--drop-caches", help="Delete the feature bank. No result is lost.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List the stored runs, with their state and size."""
    from hidekit.runs import inventory

    folder = files.runs_folder(out)
    table, caches = inventory.inventory(folder), inventory.megabytes(folder / inventory.BANK)
    if drop_caches:
        inventory.drop_caches(folder)
    if as_json:
        print(table.to_json(orient="records"))
    elif len(table):
        print(table.to_string(index=False, float_format="%.2f", na_rep=""))
    label = "Caches dropped" if drop_caches else "Caches"
    _note(f"{folder} has {len(table)} runs. {label}: {caches:.1f} MB.")


@app.command()
def sweep(
    scale: Scale = None,
    method: Axis = None,
    data: Axis = None,
    backbone: Axis = None,
    seed: Axis = None,
    changes: Changes = None,
    config: ConfigFile = None,
    on: Place = "here",
    slurm: Slurm = None,
    out: Runs = None,
    csv: Annotated[Path | None, typer.Option(help="Also write every column to this file.")] = None,
) -> None:
    """Run every combination of the settings. Commas part a setting's values."""
    from hidekit.runs.sweep import values_of

    flags = {"method": method, "data": data, "backbone": backbone, "seed": seed}
    given = _given(changes, scale=scale, **flags)
    for key in given.keys() - {"scale"}:
        given[key] = [value.strip() for value in given[key].split(",")]
    grid = _checked(_over_file(config, given))
    scale = grid.pop("scale", None)
    table = hidekit.sweep(scale, out=out, on=on, slurm=_slurm(slurm), **grid)
    varied = [key for key, values in grid.items() if len(values_of(key, values)) > 1]
    metrics = dict.fromkeys(("faa", "caa", "ffm"), 2)
    shown = dict.fromkeys(["method", *grid.keys() & {"recipe"}, *varied, *metrics])
    print(table[list(shown)].round(metrics).to_string(index=False, na_rep="failed"))
    if csv:
        files.write_atomically(csv, files.csv(table))
    if len(errors := table["error"].dropna()):
        causes = listing(errors.unique(), most=3)
        raise HidekitError(f"{len(errors)} of {len(table)} runs failed: {causes}")


@app.command()
def predict(
    run_dir: Annotated[Path, typer.Argument(help="A finished run's folder.")],
    images: Annotated[list[Path], typer.Argument(help="Image files, folders or zips.")],
    batch_size: Annotated[int | None, typer.Option(help="It never changes a prediction.")] = None,
    task: Annotated[int | None, typer.Option(help="Their task, if scenario=task.")] = None,
    backbone: Moved = None,
    data: Moved = None,
    method: UsersClass = None,
    as_json: Json = False,
) -> None:
    """Label images with a stored run's model."""
    model = _load(run_dir, method, backbone=backbone, data=data)
    table = model.predict(images, batch_size, task=task)
    if as_json:
        print(json.dumps(table.to_dict("records")))
    else:
        print(table.to_string(index=False, float_format="%.3f"))


@app.command()
def figures(
    scale: Annotated[
        str | None,
        typer.Option(help="demo, laptop, overnight or paper. Default: all that have records."),
    ] = None,
    whole_grid: WholeGrid = False,
    out: Figures = None,
    venue: Venue = "neurips",
    changes: Changes = None,
    runs: Runs = None,
) -> None:
    """Redraw every figure and table from records, with no training or download."""
    from hidekit.methods.presets import SCALES

    studies = [
        hidekit.study.Study(**_settings(changes, scale=name), out=runs, whole_grid=whole_grid)
        for name in ([scale] if scale else SCALES)
    ]
    written = [file for study in studies for file in study.export(folder=out, venue=venue)]
    if not written:
        command = f"hidekit reproduce --scale {studies[0].scale}"
        raise HidekitError(f"There are no such records yet; make them with: {command}")
    print("\n".join(map(str, written)))


@app.command()
def reproduce(
    names: Annotated[
        list[str] | None, typer.Argument(help="Figures and tables, such as table3. Default: all.")
    ] = None,
    scale: Scale = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the missing runs.")] = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Ignore the shipped records.")] = False,
    whole_grid: WholeGrid = False,
    on: Place = "here",
    slurm: Slurm = None,
    out: Figures = None,
    venue: Venue = "neurips",
    changes: Changes = None,
    runs: Runs = None,
) -> None:
    """Run whatever the figures and tables still need, then draw them."""
    from hidekit.figures.style import width
    from hidekit.runs.shelf import in_words

    width(venue)  # A mistyped venue should not wait for the runs.
    settings = _settings(changes, scale=scale)
    study = hidekit.study.Study(**settings, out=runs, fresh=fresh, whole_grid=whole_grid)
    plan = study.plan(*names or ())
    for missing, work, seconds in plan.itertuples(index=False):
        print(f"{in_words(seconds):<14} {missing}  ({work})")
    total = f"{len(plan)} missing: {in_words(plan['seconds'].sum())} on this machine."
    print(total if len(plan) else f"Nothing is missing at {study.scale} scale.", flush=True)
    if not dry_run:
        study.reproduce(*names or (), on=on, slurm=_slurm(slurm))
        print("\n".join(map(str, study.export(*names or (), folder=out, venue=venue))))


@app.command()
def check(
    device: Annotated[str, typer.Option(help="auto, cuda, mps or cpu.")] = "auto",
    precision: Annotated[str, typer.Option(help="auto, bf16, fp16 or fp32.")] = "auto",
) -> None:
    """Try each method on this machine's device, and estimate the cost of a paper run."""
    from hidekit.runs.check import check

    for line in check(device, precision):
        print(line, flush=True)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(context: typer.Context, scale: Scale = None) -> None:
    """Open JupyterLab on the notebooks. Other options, such as --port, go to JupyterLab."""
    from hidekit.cli.launch import open_lab

    open_lab(scale, context.args)


def _report(result: "hidekit.Run", as_json: bool) -> None:
    figure = result.folder / "accuracy.png"
    try:
        if not figure.exists():
            hidekit.figures.export(result.plot(), figure)
    except ModuleNotFoundError as error:  # Cluster nodes often lack plotting libraries.
        _note(f"No figure was drawn, since {error.name} is not installed.")
    except HidekitError as error:  # The run's folder may be read-only.
        _note(f"No figure was drawn. {error}")
    places = {"Folder": result.folder, "Figure": figure}
    rows = [f"  {name:<24}{path}" for name, path in places.items() if path.exists()]
    print(json.dumps(result.record) if as_json else "\n".join([repr(result), *rows]))


def _load(run_dir: Path, method: str | None, **moved: Path | None) -> "hidekit.Run":
    """A stored run, after importing the class that the user names for it."""
    from hidekit.cli.importing import import_class

    named = import_class(method).__name__ if method else None
    stored = hidekit.load(run_dir, **moved)
    if named not in (None, actual := stored.config.method.partition("@")[0]):
        raise HidekitError(f"This run is of {actual}, not of {named}.")
    return stored


def _settings(changes: list[str] | None, **flags: str | None) -> dict[str, Any]:
    return _checked(_given(changes, **flags))


def _over_file(file: Path | None, given: dict[str, Any]) -> dict[str, Any]:
    from hidekit.runs import configfile

    return configfile.overruled(configfile.read(file), given) if file else given


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with each `module:Class` imported. A name that is no setting is refused."""
    from hidekit.cli.importing import import_class
    from hidekit.runs.config import KEYS

    known = [*KEYS, "protocol"]

    def imported(method: Any) -> Any:
        if ":" in str(method):
            method = import_class(str(method))
            known.extend(method.added_settings())
        return method

    if isinstance(methods := settings.get("method"), list):
        settings = settings | {"method": [imported(method) for method in methods]}
    elif methods:
        settings = settings | {"method": imported(methods)}
    for key in settings:
        check_choice("setting", key, known)
    return settings


def _given(changes: list[str] | None, **flags: str | None) -> dict[str, Any]:
    settings = {key: value for key, value in flags.items() if value is not None}
    for key, value in _pairs(changes, "--set", "epochs=5"):
        if settings.setdefault(key, value) != value:
            raise HidekitError(f"{key} is given twice, as {settings[key]!r} and as {value!r}.")
    return settings


def _slurm(options: list[str] | None) -> dict[str, Any]:
    return {
        key: int(value) if value.isdigit() else None if value == "none" else value
        for key, value in _pairs(options, "--slurm", "time=600")
    }


def _pairs(given: list[str] | None, flag: str, example: str) -> Iterator[tuple[str, str]]:
    for pair in given or []:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals:
            raise HidekitError(f"{flag} takes KEY=VALUE, such as {example}, not {pair!r}.")
        yield key, value


def _note(message: str) -> None:
    print(" ".join(message.split()), file=sys.stderr)


def _with_choices(error: typer.TyperException) -> str:
    """A usage error, with the commands or options that there are."""
    command = getattr(error, "cmd", None)
    options = [name for p in getattr(command, "params", []) for name in p.opts if name[0] == "-"]
    choices, message = getattr(command, "commands", options), error.format_message()
    listed = choices and not isinstance(error, typer.BadParameter)
    return f"{message} Choose from: {', '.join(choices)}." if listed else message


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: _note(f"hidekit: warning: {message}")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], "hidekit", standalone_mode=False))
    except typer.TyperException as error:
        _note(f"hidekit: {_with_choices(error)}")
        sys.exit(2)
    except (HidekitError, OSError) as error:
        _note(f"hidekit: {error}")
        sys.exit(1)
