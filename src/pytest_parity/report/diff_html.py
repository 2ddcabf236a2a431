"""`parity diff --html`: an overview by depth, then three bar charts of what changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from . import diff_words as say
from .diff_words import Json
from .page import Html, page, table, tag

_SERIES = 6  # the colours that the shared style defines
_CHARTS: dict[str, Callable[[Json], float | None]] = {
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
    pairs = result["pairs"]
    files = (
        _tr(say.letter(index), tag("code", checkpoint["source"]), _contents(checkpoint))
        for index, checkpoint in enumerate(result["checkpoints"])
    )
    verdicts = (
        _tr(_key(index, pair), tag("span", say.verdict(pair), class_="good" * pair["same"] or None))
        for index, pair in enumerate(pairs)
    )
    threshold = f"A tensor counts as changed over a relative L1 of {result['threshold']:g}."
    return page(
        "parity diff: " + ", ".join(checkpoint["source"] for checkpoint in result["checkpoints"]),
        tag("h1", f"The checkpoints {_outcome(result)}"),
        table(("", "Checkpoint", "Contents"), files),
        table(("Pair", "Result"), verdicts),
        tag("p", threshold, class_="muted") if result["threshold"] else None,
        *map(_misfits, pairs),
        *(
            tag("p", f"{say.pair_name(pair)}: {line}", class_="muted")
            for pair in pairs
            for line in (*say.settings(pair), *say.beside_the_tensors(pair))
        ),
        *(
            tag("pre", "\n".join([say.pair_name(pair), *unjudged]))
            for pair in pairs
            if (unjudged := say.unjudged(pair))
        ),
        _depth(pairs),
        _changed(pairs),
        *map(_moved, pairs),
        css=_CSS,
    )


def _outcome(result: Json) -> str:
    if any(pair["differs"] for pair in result["pairs"]):
        return "differ"
    return "are the same" if result["same"] else "could not be compared in full"


def _contents(checkpoint: Json) -> str:
    return "; ".join([say.contents(checkpoint), *say.left_out(checkpoint)])


def _tr(*cells: object) -> Html:
    return tag("tr", *(tag("td", cell) for cell in cells))


def _colour(index: int) -> str:
    return f"background:var(--series-{index % _SERIES})"


def _key(index: int, pair: Json) -> Html:
    return tag("span", tag("i", style=_colour(index)), say.pair_name(pair), class_="key")


def _section(title: str, text: str, pairs: list[Json], chart: Html) -> Html:
    legend = tag("p", *map(_key, range(len(pairs)), pairs), class_="legend")
    return tag("section", tag("h2", title), tag("p", text, class_="muted"), legend, chart)


def _across(pairs: list[Json], level: str) -> dict[str, list[Json | None]]:
    """One line for each tensor or block, with its figures in every pair, by its earliest name."""
    lines: dict[str, list[Json | None]] = {}
    earliest: dict[tuple[int, str], str] = {}
    for index, pair in enumerate(pairs):
        for row in pair[level]:
            own = row.get("a") or row["name"]
            line = lines.setdefault(earliest.get((pair["a"], own), own), [None] * len(pairs))
            line[index] = line[index] if (line[index] or {}).get("changed") else row
        for tensor in pair["tensors"]:
            left, right = ("a", "b") if level == "tensors" else ("block", "block_b")
            name = earliest.get((pair["a"], tensor[left]), tensor[left])
            earliest.setdefault((pair["b"], tensor[right]), name)
    return lines


def _bars(
    pairs: list[Json], line: list[Json | None], measure: Callable[[Json], float | None], top: float
) -> Html:
    if all(row and not row["changed"] and not row["max_abs"] for row in line):
        return tag("div", "unchanged", class_="bar muted")
    bars = []
    for index, (pair, row) in enumerate(zip(pairs, line, strict=True)):
        value = measure(row) if row else None
        fill = tag("i", style=f"width:{value / top:.1%};{_colour(index)}") if value else None
        label = tag("span", say.figure(value), class_=None if value else "muted")
        if row and row["non_finite"]:
            label = tag("span", "non-finite", class_="bad")
        elif row and not row["changed"] and not value:
            label = tag("span", "unchanged", class_="muted")
        hint = say.pair_name(pair) + (
            f": max |difference| {say.figure(row['max_abs'])}, cosine {say.cosine(row['cosine'])}"
            if row
            else ": not paired"
        )
        bars.append(
            tag(
                "div",
                tag("b", style=_colour(index)),
                label,
                tag("div", fill),
                class_="bar",
                title=hint,
            )
        )
    return Html("".join(bars))


def _chart(
    first: str, pairs: list[Json], lines: dict[str, list[Json | None]], titles: list[str]
) -> Html:
    rows = [row for line in lines.values() for row in line if row]
    tops = {title: max((_CHARTS[title](row) or 0 for row in rows), default=0) for title in titles}
    body = []
    for name, line in lines.items():
        notes = (
            tag("div", f"{say.pair_name(pair)}: {say.remark(row)}", class_="note muted")
            for pair, row in zip(pairs, line, strict=True)
            if row and "status" in row and say.remark(row)
        )
        label = tag("div", tag("div", name, class_="name"), *notes)
        body.append(_tr(label, *(_bars(pairs, line, _CHARTS[t], tops[t]) for t in titles)))
    return table((first, *titles), body, "chart")


def _depth(pairs: list[Json]) -> Html:
    chart = _chart("Block", pairs, _across(pairs, "blocks"), ["Relative L1"])
    text = "Relative L1 is the summed difference over the larger of the two summed magnitudes."
    return _section("By depth", text, pairs, chart)


def _changed(pairs: list[Json]) -> Html | None:
    def size(item: tuple[str, list[Json | None]]) -> tuple[bool, float]:
        rows = list(filter(None, item[1]))
        return any(row["non_finite"] for row in rows), max(row["relative_l1"] or 0 for row in rows)

    ranked = sorted(_across(pairs, "tensors").items(), key=size, reverse=True)
    lines = {name: line for name, line in ranked if any(map(say.has_moved, filter(None, line)))}
    if not lines:
        return None
    text = "Most changed first. Each column has its own linear scale; point at a bar for more."
    return _section("Changed tensors", text, pairs, _chart("Tensor", pairs, lines, list(_CHARTS)))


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
    moved = _remarks(t for t in pair["tensors"] if t["how"] and not t["changed"])
    return _lists(pair, {"moved but unchanged": moved}, opened=False)


def _remarks(tensors: Iterable[Json]) -> list[Html]:
    return [_tr(tag("code", tensor["a"]), say.remark(tensor)) for tensor in tensors]


def _lists(pair: Json, lists: dict[str, list[Html]], *, opened: bool) -> Html | None:
    parts = [
        tag(
            "details",
            tag("summary", f"{len(rows):,} {title}"),
            table(("Tensor", ""), rows),
            open="" if opened else None,
        )
        for title, rows in lists.items()
        if rows
    ]
    return tag("section", tag("h2", say.pair_name(pair)), *parts) if parts else None
