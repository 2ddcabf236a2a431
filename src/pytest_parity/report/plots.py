"""The two pictures of the HTML report, as SVG."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..core.heat import MASKED, NON_FINITE
from ..results import Heat, Place
from .page import Html, tag
from .words import figure, printable

WIDTH, HEIGHT, LEFT, EDGE = 1000, 250, 52, 14
# Under float32's rounding, with room to spare. Equal values are drawn on this floor.
FLOOR = 1e-9
CELL = 10
# Past this many places, the dots would hide the line.
DOTTED = 300
# Past this many faults, their names would fill the page, and each has its number.
MAX_NAMED = 12
# The class and the radius of a place's dot, by its verdict.
_DOTS = {"ok": (None, 2), "fault": ("fault", 5)}
_EXCUSED_DOT = "excused", 3
LETTER, LINE = 7.3, 15  # of a label, in pixels
CSS = """
figure { margin: 12px 0 20px; }
figcaption { color: var(--muted); font-size: 13px; }
svg { display: block; width: 100%; }
svg text { fill: var(--muted); font-size: 12px; }
.grid { stroke: var(--line); }
.trace { fill: none; stroke-width: 1.5; stroke-linejoin: round; }
.trace.error { stroke: var(--series-0); } .trace.noise { stroke: var(--series-1); }
circle { fill: var(--series-0); } circle.fault { fill: var(--bad); }
circle.excused { fill: var(--paper); stroke: var(--series-0); stroke-width: 1.5; }
svg text.fault { fill: var(--bad); font-family: ui-monospace, "DejaVu Sans Mono", monospace;
  stroke: var(--paper); stroke-width: 4; paint-order: stroke; }
.leader { stroke: var(--bad); stroke-opacity: 0.3; }
svg.heat { background: var(--panel); shape-rendering: crispEdges; }
.key { display: inline-block; margin-right: 16px; }
.key i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; }
"""
# One hue that darkens, so that it reads in grey and under colour blindness.
_SHADES = "fff5eb fee6ce fdd0a2 fdae6b fd8d3c f16913 d94801 a63603 7f2704".split()  # noqa: SIM905
_COLOURS = {
    **{str(level): f"#{shade}" for level, shade in enumerate(_SHADES, 1)},
    MASKED: "#9aa4b2",
    NON_FINITE: "#7b2ff7",
}


@dataclass(frozen=True)
class _Canvas:
    """Places run across, and errors go up on a log scale, between two powers of ten."""

    places: int
    low: int
    high: int

    @classmethod
    def fitting(cls, places: Sequence[Place]) -> _Canvas:
        values = [place.error for place in places] + [place.noise for place in places]
        sizes = [value for value in values if 0 < value < math.inf] or [FLOOR]
        low = math.floor(math.log10(max(min(sizes), FLOOR)))
        high = math.ceil(math.log10(max(sizes)))
        return cls(len(places), low, max(high, low + 1))

    def x(self, index: int) -> float:
        return round(LEFT + (WIDTH - LEFT - EDGE) * (index + 0.5) / self.places, 1)

    def y(self, value: float) -> float:
        power: float = self.high
        if math.isfinite(value):
            power = min(math.log10(max(value, 10.0**self.low)), self.high)
        return round(EDGE + (HEIGHT - 3 * EDGE) * (self.high - power) / (self.high - self.low), 1)


def depth_plot(places: Sequence[Place]) -> Html:
    """Each place's error and noise, on a log scale, in the order of execution."""
    canvas = _Canvas.fitting(places)
    faults = {index: place for index, place in enumerate(places) if place.verdict == "fault"}
    are_named = len(faults) <= MAX_NAMED
    labels, top = _labels(faults, canvas, are_named)
    picture = tag(
        "svg",
        *_grid(canvas),
        _curve([place.noise for place in places], canvas, "trace noise"),
        _curve([place.error for place in places], canvas, "trace error"),
        *_dots(places, canvas),
        *labels,
        tag("text", "first place", x=LEFT, y=HEIGHT - 8),
        tag("text", f"place {len(places):,}", x=WIDTH - EDGE, y=HEIGHT - 8, text_anchor="end"),
        viewBox=f"0 {top} {WIDTH} {HEIGHT - top}",
        role="img",
        aria_label="Error against rounding noise, by depth",
        class_="depth",
    )
    fault_key = "fault" if are_named else "fault, by its number among the paired layers"
    caption = (
        _key("var(--series-0)", "relative error on identical inputs, with 0 on the bottom line"),
        _key("var(--series-1)", "rounding noise"),
        _key("var(--bad)", fault_key),
    )
    return tag("figure", picture, tag("figcaption", *caption))


def _grid(canvas: _Canvas) -> Iterator[Html]:
    step = math.ceil((canvas.high - canvas.low) / 9)
    for power in range(canvas.low, canvas.high + 1, step):
        y = canvas.y(10.0**power)
        yield tag("line", x1=LEFT, x2=WIDTH - EDGE, y1=y, y2=y, class_="grid")
        yield tag("text", f"1e{power}", x=LEFT - 6, y=y + 4, text_anchor="end")


def _curve(values: list[float], canvas: _Canvas, class_: str) -> Html:
    points = (f"{canvas.x(index)},{canvas.y(value)}" for index, value in enumerate(values))
    return tag("polyline", points=" ".join(points), class_=class_)


def _dots(places: Sequence[Place], canvas: _Canvas) -> Iterator[Html]:
    for index, place in enumerate(places):
        if place.verdict == "ok" and len(places) > DOTTED:
            continue
        class_, radius = _DOTS.get(place.verdict, _EXCUSED_DOT)
        hint = tag("title", f"{place_name(place)}: {figure(place.error)}, {place.verdict}")
        x, y = canvas.x(index), canvas.y(place.error)
        yield tag("circle", hint, cx=x, cy=y, r=radius, class_=class_)


def _labels(faults: dict[int, Place], canvas: _Canvas, are_named: bool) -> tuple[list[Html], int]:
    """In rows above the plot, each in the first that has room for it. Also the top of those."""
    leaders, texts = [], []
    row_ends: dict[int, float] = {}
    for index, place in faults.items():
        text = place_name(place) if are_named else str(index + 1)
        x, y = canvas.x(index), canvas.y(place.error)
        width = LETTER * len(text)
        start = max(0.0, min(x - width / 2, WIDTH - width))
        row = next((row for row, end in row_ends.items() if end + LETTER <= start), len(row_ends))
        row_ends[row] = start + width
        leaders.append(tag("line", x1=x, x2=x, y1=3 - row * LINE, y2=y, class_="leader"))
        texts.append(tag("text", text, x=round(start, 1), y=-row * LINE, class_="fault"))
    return [*leaders, *texts], -len(row_ends) * LINE


def has_pattern(heat: Heat) -> bool:
    """An error of much the same size everywhere makes a picture of one colour."""
    levels = set("".join(heat.cells))
    if len(levels) < 2:
        return False
    is_all_error = levels <= set("123456789")
    return heat.peak >= 2 * heat.least or not is_all_error


def place_name(place: Place) -> str:
    name = printable(place.candidate or "(the model)")
    return f"{name} (input)" if place.edge == "in" else name


def heat_map(heat: Heat, title: str) -> Html:
    outlines = _outlines(heat)
    drawn = [level for level in _COLOURS if level in outlines]
    columns, rows = len(heat.cells[0]), len(heat.cells)
    picture = tag(
        "svg",
        *(tag("path", d=outlines[level], fill=_COLOURS[level]) for level in drawn),
        viewBox=f"0 0 {columns} {rows}",
        preserveAspectRatio="none",
        style=f"height:{max(rows * CELL * 0.4, 4 * CELL):.0f}px;max-width:{columns * 4 * CELL}px",
        role="img",
        aria_label=f"Where the error lies in {title}",
        class_="heat",
    )
    *leading, last = heat.shape
    axes = f"Across, the last axis ({last})"
    if leading:
        axes += f"; down, {' by '.join(map(str, leading))}"
    text = tag("div", f"Largest |difference| in {title}. {axes}.")
    return tag("figure", picture, tag("figcaption", text, *_legend(heat, drawn)))


def _outlines(heat: Heat) -> dict[str, str]:
    """For each level, an SVG path around its cells. Neighbours in a row share one rectangle."""
    outlines: dict[str, str] = defaultdict(str)
    for down, row in enumerate(heat.cells):
        across = 0
        for level, cells in itertools.groupby(row):
            length = len(list(cells))
            outlines[level] += f"M{across} {down}h{length}v1h-{length}z"
            across += length
    return outlines


def _legend(heat: Heat, drawn: list[str]) -> Iterator[Html]:
    if heat.peak > heat.least:
        for level in (9, 7, 5, 3, 1):
            size = heat.peak * (heat.least / heat.peak) ** ((9 - level) / 8)
            yield _key(_COLOURS[str(level)], figure(size))
    elif heat.peak:
        yield _key(_COLOURS["9"], figure(heat.peak))
    if MASKED in drawn:
        yield _key(_COLOURS[MASKED], "masked")
    if NON_FINITE in drawn:
        yield _key(_COLOURS[NON_FINITE], "not finite")


def _key(colour: str, text: str) -> Html:
    return tag("span", tag("i", style=f"background:{colour}"), text, class_="key")
