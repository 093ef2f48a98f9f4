"""What every widget has: a picture drawn off the kernel's thread, its code, and Export."""

import base64
import html
import logging
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import ipywidgets as ui
from IPython.display import display

from hidekit.core import progress
from hidekit.core.errors import HidekitError
from hidekit.core.files import figures_folder
from hidekit.figures.canvas import SCREEN_WIDTH, Plot, picture_html
from hidekit.figures.saving import export
from hidekit.figures.style import VENUES
from hidekit.widgets.controls import button, menu, row, sentence, show

Choices = dict[str, Any]
_VIEWS_KEPT = 64
# A widget dies with its kernel, so a still copy follows it. Only one of them shows at a time.
_ONE_OF_TWO = """<style>body:has(.%(live)s) .%(live)s-still,
.jp-OutputArea-child:not(:has(.%(live)s))\
:has(+ .jp-OutputArea-child .%(live)s-still) {display: none}</style>"""
_CODE_STYLE = (
    "white-space:pre-wrap; word-break:normal; line-height:1.3; font-size:12px; margin:4px 0; "
    "max-height:14em; overflow:auto"
)
_log = logging.getLogger("hidekit")


class Cancelled(Exception):
    """Raised inside work that is no longer wanted."""


class View(NamedTuple):
    """What a widget shows for one state of its controls."""

    summary: str  # HTML
    code: str
    png: bytes = b""
    draw: Callable[[], Plot] | None = None  # Draws it again for export. A final view has one.


def drawn(summary: str, code: Sequence[str], draw: Callable[[], Plot]) -> View:
    """A finished view. Its lines of `code` run as they are in a cell of their own."""
    return View(summary, "\n".join(["import hidekit", *code]), draw().png(), draw)


def error_text(error: Exception) -> str:
    return str(error) if isinstance(error, HidekitError) else f"{type(error).__name__}: {error}"


def in_background() -> bool:
    """Colab shows nothing that a thread sends once its cell has ended."""
    return "google.colab" not in sys.modules


class Panel(ui.VBox):
    """A subclass gives `controls` and `_views`; a change of a control redraws the one picture."""

    def __init__(
        self,
        name: str,
        controls: dict[str, ui.ValueWidget],
        rows: Sequence[ui.Widget],
        actions: Sequence[ui.Widget] = (),
    ) -> None:
        self.controls, self._name = controls, name
        self._summary, self._message, self._code = sentence(), sentence(), ui.HTML()
        self._picture = ui.Image(
            format="png", layout={"max_width": f"{SCREEN_WIDTH}px", "width": "100%"}
        )
        self._venue = menu("Venue", list(VENUES), "neurips")
        self._export = button("Export", lambda: self._later(self._export_and_say))
        foot = row(*actions, self._export, self._venue, self._message)
        super().__init__([*rows, self._summary, self._picture, foot, self._code])
        self._live = f"hidekit-{self.model_id}"
        for style in (self._live, f"hidekit-{name}", "mathjax_ignore", "tex2jax_ignore"):
            self.add_class(style)
        self._message.add_class("hidekit-message")

        self._view = View("", "")
        self._seen: OrderedDict[str, View] = OrderedDict()
        self._worker = ThreadPoolExecutor(1)
        self._pending: list[Future[None]] = []  # The last work that was asked for.
        self._wanted: Choices = {}
        self._linking = False  # While controls change each other.
        self._stills: list[Any] = []
        self._exported: tuple[View, str] | None = None  # With its venue.
        self._files: list[Path] = []
        self._lock = threading.RLock()
        for key, control in controls.items():
            control.observe(lambda _, key=key: self._changed(key), "value")
        self._changed(None)
        self.wait()  # The first picture is the one that a saved notebook keeps.

    @property
    def code(self) -> str:
        """The Python that reproduces the current view."""
        return self._view.code

    def wait(self) -> None:
        """Return once the view has caught up with the controls."""
        wait(self._pending)

    def export(self, path: str | Path | None = None) -> list[Path]:
        """Write the current view to `path`, or under an unused name in `figures/`."""
        self.wait()
        return self._write(path)

    def _views(self, choices: Choices) -> Iterator[View]:
        """Ever more complete views of `choices`."""
        raise NotImplementedError

    def _link(self, changed: str | None) -> None:
        """Bring the other controls into line with the one that `changed`."""

    def _choices(self) -> Choices:
        return {key: control.value for key, control in self.controls.items()}

    def _changed(self, key: str | None) -> None:
        with self._lock:
            if self._linking:
                return
            self._linking = True
            try:
                self._link(key)
            finally:
                self._linking = False
            choices = self._wanted = self._choices()
            self._display(View("", "", self._view.png))
        self._later(lambda: self._redraw(choices))
        if in_background():
            self._worker.submit(self._when_idle, choices)

    def _later(self, work: Callable[[], None]) -> None:
        if in_background():
            self._pending = [self._worker.submit(work)]
        else:
            work()

    def _prepare(self, choices: Choices) -> None:
        """Work ahead while the controls are left alone."""

    def _when_idle(self, choices: Choices) -> None:
        def listen(*_: object) -> None:
            if self._pending is not pending:
                raise Cancelled

        pending = self._pending
        with suppress(Exception), progress.listening(listen), progress.job(0):
            if self._wanted is choices and all(work.done() for work in pending):
                self._prepare(choices)

    def _redraw(self, choices: Choices) -> None:
        def listen(stage: str, done: float) -> None:
            if self._wanted is not choices:
                raise Cancelled
            if done:
                self._say(f"Running the backbone for {stage}: {done:.0%}")
            elif stage.endswith("."):  # What is about to take a while.
                self._say(stage)

        key = repr(choices)

        def clear() -> None:
            listen("", 0)
            self._display(View("", ""))

        with suppress(Cancelled), self._reporting(clear), progress.listening(listen):
            listen("", 0)
            if key not in self._seen:
                self._say(
                    "Working… The faded picture is the last." if self._view.png else "Working…"
                )
            for view in [self._seen[key]] if key in self._seen else self._views(choices):
                with self._lock:
                    listen("", 0)
                    self._display(view)
            self._say("")
            if view.draw is not None:
                self._seen[key] = view
                self._seen.move_to_end(key)
                if len(self._seen) > _VIEWS_KEPT:
                    self._seen.popitem(last=False)
            for still in self._stills:
                still.update(self._still(), raw=True)

    def _display(self, view: View) -> None:
        self._view = view
        self._summary.value, self._picture.value = view.summary, view.png
        show(self._picture, bool(view.png))
        self._picture.layout.opacity = None if view.draw else "0.15"
        self._code.value = f'<pre style="{_CODE_STYLE}">{html.escape(view.code)}</pre>'
        self._export.disabled = view.draw is None

    def _write(self, path: str | Path | None) -> list[Path]:
        if self._view.draw is None:
            raise HidekitError("There is no finished view to export.")
        if path is None:
            names = (figures_folder() / f"{self._name}-{n}.pdf" for n in count(1))
            path = next(name for name in names if not name.exists())
        return export(self._view.draw(), path, venue=self._venue.value)

    def _export_and_say(self) -> None:
        with self._reporting():
            wanted = self._view, self._venue.value
            if wanted != self._exported or not self._files[0].exists():  # Not a double click.
                self._say("Exporting…")
                self._files, self._exported = self._write(None), wanted
            first, *others = self._files
            beside = ", ".join(file.name.split(".", 1)[1] for file in others)
            self._say(f"Wrote {first}, with {beside}.")

    def _say(self, text: str, error: bool = False) -> None:
        colour = "var(--jp-error-color1, #b00)" if error else "inherit"
        self._message.value = f'<span style="color:{colour}">{html.escape(text)}</span>'

    @contextmanager
    def _reporting(self, after_error: Callable[[], None] = lambda: None) -> Iterator[None]:
        """An error in a thread would vanish, so it appears in the widget as a sentence."""
        try:
            yield
        except Cancelled:
            pass
        except Exception as error:
            _log.debug("The %s failed.", self._name, exc_info=True)
            after_error()
            self._say(error_text(error), error=True)

    def _static_png(self) -> bytes:
        return self._view.png

    def _still(self) -> dict[str, str]:
        picture = picture_html(self._static_png()) if self._view.draw else ""
        note = "<small>A picture of a widget. Run its cell to use it.</small>"
        parts = "".join(f"<div>{part}</div>" for part in (self._view.summary, picture, note))
        styles = f"{self._live}-still mathjax_ignore tex2jax_ignore"
        page = _ONE_OF_TWO % {"live": self._live} + f'<div class="{styles}">{parts}</div>'
        return {"text/html": page}

    def _ipython_display_(self) -> None:
        display(super()._repr_mimebundle_() | {"text/plain": f"<hidekit {self._name}>"}, raw=True)
        self._stills.append(display(self._still(), raw=True, display_id=True))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """With the picture, for a host that has no widgets."""
        bundle = super()._repr_mimebundle_(**options) | {"text/plain": f"<hidekit {self._name}>"}
        if self._view.png:
            bundle["image/png"] = base64.b64encode(self._static_png()).decode()
        return bundle
