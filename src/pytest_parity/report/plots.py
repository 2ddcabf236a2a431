"""The two pictures of the HTML report, as SVG."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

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


def depth_plot(places: Sequence[Place]) -> Html:
    """Each place's error and noise, on a log scale, in the order of execution."""
    sizes = [v for p in places for v in (p.error, p.noise) if math.isfinite(v) and v > 0]
    low = math.floor(math.log10(max(min(sizes, default=FLOOR), FLOOR)))
    high = max(math.ceil(math.log10(max(sizes, default=FLOOR))), low + 1)

    def x(index: float) -> float:
        return round(LEFT + (WIDTH - LEFT - EDGE) * (index + 0.5) / len(places), 1)

    def y(value: float) -> float:
        power = min(math.log10(max(value, 10.0**low)), high) if math.isfinite(value) else high
        return round(EDGE + (HEIGHT - 3 * EDGE) * (high - power) / (high - low), 1)

    marks = []
    for power in range(low, high + 1, math.ceil((high - low) / 9)):
        level = y(10.0**power)
        marks.append(tag("line", x1=LEFT, x2=WIDTH - EDGE, y1=level, y2=level, class_="grid"))
        marks.append(tag("text", f"1e{power}", x=LEFT - 6, y=level + 4, text_anchor="end"))
    for name in ("noise", "error"):
        points = " ".join(f"{x(i)},{y(getattr(p, name))}" for i, p in enumerate(places))
        marks.append(tag("polyline", points=points, class_=f"trace {name}"))
    for index, place in enumerate(places):
        if place.verdict != "ok" or len(places) <= DOTTED:
            kind = {"ok": None, "fault": "fault"}.get(place.verdict, "excused")
            hint = tag("title", f"{place_name(place)}: {figure(place.error)}, {place.verdict}")
            size = 5 if kind == "fault" else 3 if kind else 2
            marks.append(tag("circle", hint, cx=x(index), cy=y(place.error), r=size, class_=kind))
    faults = {index: place for index, place in enumerate(places) if place.verdict == "fault"}
    named = len(faults) <= MAX_NAMED
    texts = {i: place_name(place) if named else str(i + 1) for i, place in faults.items()}
    labels, top = _labels([(x(i), y(faults[i].error), text) for i, text in texts.items()])
    marks += labels
    marks.append(tag("text", "first place", x=LEFT, y=HEIGHT - 8))
    marks.append(
        tag("text", f"place {len(places):,}", x=WIDTH - EDGE, y=HEIGHT - 8, text_anchor="end")
    )
    caption = (
        _key("var(--series-0)", "relative error on identical inputs, with 0 on the bottom line"),
        _key("var(--series-1)", "rounding noise"),
        _key("var(--bad)", "fault" if named else "fault, by its number among the paired layers"),
    )
    label = "Error against rounding noise, by depth"
    box = f"0 {top} {WIDTH} {HEIGHT - top}"
    picture = tag("svg", *marks, viewBox=box, role="img", aria_label=label, class_="depth")
    return tag("figure", picture, tag("figcaption", *caption))


def _labels(faults: list[tuple[float, float, str]]) -> tuple[list[Html], int]:
    """In rows above the plot, each in the first that has room for it. Also the top of those."""
    marks, ends = [], list[float]()
    for x, y, text in faults:
        width = LETTER * len(text)
        start = max(0.0, min(x - width / 2, WIDTH - width))
        row = next((row for row, end in enumerate(ends) if end + LETTER <= start), len(ends))
        ends[row : row + 1] = [start + width]
        marks.append(tag("line", x1=x, x2=x, y1=3 - row * LINE, y2=y, class_="leader"))
        marks.append(tag("text", text, x=round(start, 1), y=-row * LINE, class_="fault"))
    return [*marks[::2], *marks[1::2]], -len(ends) * LINE


def has_pattern(heat: Heat) -> bool:
    """An error of much the same size everywhere makes a picture of one colour."""
    levels = set("".join(heat.cells))
    return len(levels) > 1 and (heat.peak >= 2 * heat.least or not levels <= set("123456789"))


def place_name(place: Place) -> str:
    return printable(place.candidate or "(the model)") + " (input)" * (place.edge == "in")


def heat_map(heat: Heat, title: str) -> Html:
    runs: dict[str, list[str]] = defaultdict(list)
    for down, row in enumerate(heat.cells):
        across = 0
        for level, same in itertools.groupby(row):
            length = len(list(same))
            runs[level].append(f"M{across} {down}h{length}v1h-{length}z")
            across += length
    columns, rows = len(heat.cells[0]), len(heat.cells)
    picture = tag(
        "svg",
        *(tag("path", d="".join(runs[k]), fill=c) for k, c in _COLOURS.items() if k in runs),
        viewBox=f"0 0 {columns} {rows}",
        preserveAspectRatio="none",
        style=f"height:{max(rows * CELL * 0.4, 4 * CELL):.0f}px;max-width:{columns * 4 * CELL}px",
        role="img",
        aria_label=f"Where the error lies in {title}",
        class_="heat",
    )
    keys = [
        _key(
            _COLOURS[level], figure(heat.peak * (heat.least / heat.peak) ** ((9 - int(level)) / 8))
        )
        for level in ("97531" if heat.peak > heat.least else "9" * bool(heat.peak))
    ]
    named = {MASKED: "masked", NON_FINITE: "not finite"}
    keys += [_key(_COLOURS[level], name) for level, name in named.items() if level in runs]
    down_axes = f"; down, {' by '.join(map(str, heat.shape[:-1]))}" * (len(heat.shape) > 1)
    axes = f"Largest |difference| in {title}. Across, the last axis ({heat.shape[-1]}){down_axes}."
    return tag("figure", picture, tag("figcaption", tag("div", axes), *keys))


def _key(colour: str, text: str) -> Html:
    return tag("span", tag("i", style=f"background:{colour}"), text, class_="key")
