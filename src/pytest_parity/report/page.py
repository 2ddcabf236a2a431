"""The shell of every HTML report: one file, with no script and nothing to fetch.

Build markup with `tag`, which escapes every plain string, so a user's text stays text.
"""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from ..seals import SEAL


class Html(str):
    """Markup that is already safe."""


def escape(content: object) -> Html:
    if isinstance(content, Html):
        return content
    # A file name that is not UTF-8 arrives with lone surrogates, which cannot be written out.
    return Html(html.escape(str(content).encode("utf-8", "replace").decode()))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """An element. Write `class_` for `class`. A child or an attribute that is None is left out."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    inner = "".join(escape(child) for child in children if child is not None)
    return Html(f"<{name}{listed}>{inner}</{name}>")


def table(headings: Sequence[object], rows: Iterable[Html], class_: str | None = None) -> Html:
    """A table of `tr` elements, which scrolls sideways on a narrow screen."""
    head = tag("thead", tag("tr", *(tag("th", heading, scope="col") for heading in headings)))
    return tag("div", tag("table", head, tag("tbody", *rows), class_=class_), class_="scroll")


def page(title: str, *body: object, css: str = "") -> str:
    """A whole document. `css` adds to the shared style, and may use its colour variables."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta name="generator" content="{SEAL}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"{tag('title', title)}<style>{_CSS}{css}</style></head>"
        f"{tag('body', tag('main', *body))}</html>\n"
    )


# The series are the Okabe-Ito colours, which stay distinct under colour blindness.
_CSS = """
:root { color-scheme: light dark; --ink: #1c2128; --muted: #5d6673; --paper: #fff;
  --panel: #f3f5f7; --line: #d9dee4; --good: #17703a; --bad: #b8271f;
  --series-0: #0072b2; --series-1: #e69f00; --series-2: #009e73; --series-3: #cc79a7;
  --series-4: #56b4e9; --series-5: #d55e00; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --muted: #9aa4b2; --paper: #14171c;
  --panel: #1f242c; --line: #343b46; --good: #5fce85; --bad: #ff8178; --series-0: #3d9be0; } }
* { box-sizing: border-box; }
body { margin: 0; background: var(--paper); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; }
main { max-width: 1200px; margin: 0 auto; padding: 24px 20px 64px; }
h1 { font-size: 24px; margin: 0 0 12px; }
h2 { font-size: 18px; margin: 36px 0 4px; }
p { margin: 4px 0 12px; }
code, pre, .name { font: 13px/1.45 ui-monospace, "DejaVu Sans Mono", monospace; }
code, .name { overflow-wrap: anywhere; }
pre { background: var(--panel); padding: 12px; overflow-x: auto; }
.scroll { overflow-x: auto; margin-bottom: 12px; }
table { border-collapse: collapse; width: 100%; font-size: 13px;
  font-variant-numeric: tabular-nums; }
th { color: var(--muted); font-weight: 600; }
th, td { text-align: left; padding: 4px 14px 4px 0; border-bottom: 1px solid var(--line); }
summary { cursor: pointer; padding: 6px 0; }
.muted { color: var(--muted); }
.good { color: var(--good); }
.bad { color: var(--bad); }
"""
