"""`parity diff --html`: an overview by depth, then three bar charts of what changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from . import diff_words as say
from .diff_words import Json
from .page import Html, page, table, tag

_SERIES = 6  # the colours that the shared style defines
# The figures of one tensor or block in each pair of checkpoints. None where it was not paired.
Figures = list[Json | None]
Measure = Callable[[Json], float | None]
_CHARTS: dict[str, Measure] = {
    "Relative L1": lambda row: row["relative_l1"],
    "Summed |difference|": lambda row: row["sum_abs"],
    # Similarities of fine-tunes all lie near 1, where bars would look alike.
    "1 \N{MINUS SIGN} cosine similarity": lambda row: (
        None if row["cosine"] is None else 1 - row["cosine"]
    ),
}
_CSS = """
.chart { table-layout: fixed; min-width: 640px; }
.chart th:first-child { width: 34%; }
.bar { display: flex; align-items: center; gap: 6px; height: 16px; font-size: 11px; }
.bar > span { flex: none; width: 62px; white-space: nowrap; }
.bar > b { flex: none; width: 5px; height: 5px; border-radius: 50%; }
.bar > div { flex: 1; }
.bar i { display: block; height: 10px; min-width: 1px; border-radius: 0 2px 2px 0; }
.key { white-space: nowrap; margin-right: 16px; }
.key i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 2px; }
.legend { position: sticky; top: 0; background: var(--paper); padding: 6px 0; margin: 0; }
.note { font-size: 11px; overflow-wrap: anywhere; }
"""


def diff_page(result: Json) -> str:
    pairs, checkpoints = result["pairs"], result["checkpoints"]
    threshold = f"A tensor counts as changed over a relative L1 of {result['threshold']:g}."
    return page(
        "parity diff: " + ", ".join(checkpoint["source"] for checkpoint in checkpoints),
        tag("h1", f"The checkpoints {_outcome(result)}"),
        table(("", "Checkpoint", "Contents"), _checkpoint_rows(checkpoints)),
        table(("Pair", "Result"), _verdict_rows(pairs)),
        tag("p", threshold, class_="muted") if result["threshold"] else None,
        *map(_misfits, pairs),
        *_asides(pairs),
        *map(_unjudged, pairs),
        _depth(pairs),
        _changed(pairs),
        *map(_moved, pairs),
        css=_CSS,
    )


def _outcome(result: Json) -> str:
    if any(pair["differs"] for pair in result["pairs"]):
        return "differ"
    return "are the same" if result["same"] else "could not be compared in full"


def _checkpoint_rows(checkpoints: list[Json]) -> Iterator[Html]:
    for index, checkpoint in enumerate(checkpoints):
        contents = "; ".join([say.contents(checkpoint), *say.left_out(checkpoint)])
        yield _tr(say.letter(index), tag("code", checkpoint["source"]), contents)


def _verdict_rows(pairs: list[Json]) -> Iterator[Html]:
    for index, pair in enumerate(pairs):
        verdict = tag("span", say.verdict(pair), class_="good" if pair["same"] else None)
        yield _tr(_key(index, pair), verdict)


def _asides(pairs: list[Json]) -> Iterator[Html]:
    for pair in pairs:
        for line in (*say.settings(pair), *say.beside_the_tensors(pair)):
            yield tag("p", f"{say.pair_name(pair)}: {line}", class_="muted")


def _unjudged(pair: Json) -> Html | None:
    lines = say.unjudged(pair)
    return tag("pre", "\n".join([say.pair_name(pair), *lines])) if lines else None


def _tr(*cells: object) -> Html:
    return tag("tr", *(tag("td", cell) for cell in cells))


def _colour(index: int) -> str:
    return f"background:var(--series-{index % _SERIES})"


def _key(index: int, pair: Json) -> Html:
    return tag("span", tag("i", style=_colour(index)), say.pair_name(pair), class_="key")


def _section(title: str, text: str, pairs: list[Json], chart: Html) -> Html:
    legend = tag("p", *map(_key, range(len(pairs)), pairs), class_="legend")
    return tag("section", tag("h2", title), tag("p", text, class_="muted"), legend, chart)


def _across(pairs: list[Json], level: str) -> dict[str, Figures]:
    """One line for each of the "tensors" or "blocks", by the name that it has earliest."""
    name_in_a, name_in_b = ("a", "b") if level == "tensors" else ("block", "block_b")
    lines: dict[str, Figures] = {}
    earliest: dict[tuple[int, str], str] = {}  # by a checkpoint and the name in it

    def earliest_name(checkpoint: int, name: str) -> str:
        return earliest.get((checkpoint, name), name)

    for index, pair in enumerate(pairs):
        for row in pair[level]:
            name = earliest_name(pair["a"], row.get("a") or row["name"])
            line = lines.setdefault(name, [None] * len(pairs))
            taken = line[index]
            if not taken or not taken.get("changed"):  # of two with one name, a changed one shows
                line[index] = row
        for tensor in pair["tensors"]:
            name = earliest_name(pair["a"], tensor[name_in_a])
            earliest.setdefault((pair["b"], tensor[name_in_b]), name)
    return lines


def _bars(pairs: list[Json], line: Figures, measure: Measure, top: float) -> Html:
    if all(row and not row["changed"] and not row["max_abs"] for row in line):
        return tag("div", "unchanged", class_="bar muted")
    bars = []
    for index, (pair, row) in enumerate(zip(pairs, line, strict=True)):
        value = measure(row) if row else None
        fill = tag("i", style=f"width:{value / top:.1%};{_colour(index)}") if value else None
        parts = tag("b", style=_colour(index)), _bar_label(row, value), tag("div", fill)
        bars.append(tag("div", *parts, class_="bar", title=_hint(pair, row)))
    return Html("".join(bars))


def _bar_label(row: Json | None, value: float | None) -> Html:
    if row and row["non_finite"]:
        return tag("span", "non-finite", class_="bad")
    if value:
        return tag("span", say.figure(value))
    if row and not row["changed"]:
        return tag("span", "unchanged", class_="muted")
    return tag("span", say.figure(value), class_="muted")


def _hint(pair: Json, row: Json | None) -> str:
    if not row:
        return f"{say.pair_name(pair)}: not paired"
    largest, cosine = say.figure(row["max_abs"]), say.cosine(row["cosine"])
    return f"{say.pair_name(pair)}: max |difference| {largest}, cosine {cosine}"


def _chart(first: str, pairs: list[Json], lines: dict[str, Figures], titles: list[str]) -> Html:
    measures = [_CHARTS[title] for title in titles]
    tops = [_largest(lines, measure) for measure in measures]
    body = []
    for name, line in lines.items():
        label = tag("div", tag("div", name, class_="name"), *_line_notes(pairs, line))
        columns = (_bars(pairs, line, measure, top) for measure, top in zip(measures, tops))
        body.append(_tr(label, *columns))
    return table((first, *titles), body, "chart")


def _paired(line: Figures) -> list[Json]:
    return [row for row in line if row]


def _largest(lines: dict[str, Figures], measure: Measure) -> float:
    values = (measure(row) or 0 for line in lines.values() for row in _paired(line))
    return max(values, default=0)


def _line_notes(pairs: list[Json], line: Figures) -> Iterator[Html]:
    for pair, row in zip(pairs, line, strict=True):
        if not row or "status" not in row:  # only a tensor has a status, and remarks
            continue
        if remark := say.remark(row):
            yield tag("div", f"{say.pair_name(pair)}: {remark}", class_="note muted")


def _depth(pairs: list[Json]) -> Html:
    chart = _chart("Block", pairs, _across(pairs, "blocks"), ["Relative L1"])
    text = "Relative L1 is the summed difference over the larger of the two summed magnitudes."
    return _section("By depth", text, pairs, chart)


def _changed(pairs: list[Json]) -> Html | None:
    every = _across(pairs, "tensors")
    moved = [name for name, line in every.items() if any(map(say.has_moved, _paired(line)))]
    if not moved:
        return None
    moved.sort(key=lambda name: _severity(every[name]), reverse=True)
    chart = _chart("Tensor", pairs, {name: every[name] for name in moved}, list(_CHARTS))
    text = "Most changed first. Each column has its own linear scale; point at a bar for more."
    return _section("Changed tensors", text, pairs, chart)


def _severity(line: Figures) -> tuple[bool, float]:
    rows = _paired(line)
    return any(row["non_finite"] for row in rows), max(row["relative_l1"] or 0 for row in rows)


def _misfits(pair: Json) -> Html | None:
    """The differences that no chart shows."""
    alone = [
        _tr(tag("code", entry["name"]), f"only in {say.letter(pair[side])}: {say.unpaired(entry)}")
        for side in "ab"
        for entry in pair[f"only_{side}"]
    ]
    mismatched = _remarks(filter(say.is_mismatched, pair["tensors"]))
    unread = [_tr(tag("code", name), why) for name, why in say.unread(pair)]
    lists = {"that could not be read": unread, "with no match": alone, "mismatched": mismatched}
    return _lists(pair, lists, opened=True)


def _moved(pair: Json) -> Html | None:
    moved = _remarks(row for row in pair["tensors"] if row["how"] and not row["changed"])
    return _lists(pair, {"moved but unchanged": moved}, opened=False)


def _remarks(tensors: Iterable[Json]) -> list[Html]:
    return [_tr(tag("code", tensor["a"]), say.remark(tensor)) for tensor in tensors]


def _lists(pair: Json, lists: dict[str, list[Html]], *, opened: bool) -> Html | None:
    parts = []
    for title, rows in lists.items():
        if rows:
            content = tag("summary", f"{len(rows):,} {title}"), table(("Tensor", ""), rows)
            parts.append(tag("details", *content, open="" if opened else None))
    return tag("section", tag("h2", say.pair_name(pair)), *parts) if parts else None
