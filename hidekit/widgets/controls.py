"""The controls that the widgets are made of."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as ui
import traitlets


def row(*children: ui.Widget) -> ui.HBox:
    layout = {"flex_flow": "row wrap", "align_items": "center", "grid_gap": "0 14px"}
    return ui.HBox(children, layout=layout)


def menu(description: str, options: Any, value: Any) -> ui.Dropdown:
    looks = {"style": {"description_width": "initial"}, "layout": {"width": "auto"}}
    return ui.Dropdown(description=description, options=options, value=value, **looks)


def toggle(description: str, value: bool) -> ui.Checkbox:
    return ui.Checkbox(value, description=description, indent=False, layout={"width": "auto"})


def button(description: str, action: Callable[[], object]) -> ui.Button:
    control = ui.Button(description=description, layout={"width": "auto"})
    control.on_click(lambda _: action())
    return control


def sentence() -> ui.HTML:
    """A place for text that wraps at the window's edge."""
    return ui.HTML(layout={"max_width": "calc(100% - 4px)"})


def show(widget: ui.DOMWidget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


class Several(ui.HBox, ui.ValueWidget):
    """A box to tick for each of `options`. Its `value` is those that are ticked."""

    children: Any
    options, value = traitlets.Tuple(), traitlets.Tuple()

    def __init__(self, description: str, options: Sequence[str] = ()) -> None:
        looks = {"flex_flow": "row wrap", "grid_gap": "0 10px", "max_height": "9em"}
        super().__init__(layout=looks | {"overflow": "hidden auto"})
        self._label = ui.Label(description)
        self.observe(self._fill, ["options", "value"])
        self.options = self.value = tuple(options)

    def _fill(self, change: Any) -> None:
        if change["name"] == "options":
            old = self.children[1:]
            self.children = [self._label, *map(self._box, self.options)]
            for box in old:
                box.close()
        for box in self.children[1:]:
            box.value = box.description in map(str, self.value)

    def _box(self, name: str) -> ui.Checkbox:
        def tick(change: Any) -> None:
            ticked = {*map(str, self.value)}
            if change["new"] != (name in ticked):
                self.value = tuple(each for each in self.options if each in ticked ^ {name})

        box = toggle(name, False)
        box.observe(tick, "value")
        return box
