"""Self-contained HTML without scripts. Every string is escaped unless it is `Html`, made here."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable, Sequence
from html import escape
from pathlib import Path

# Every rule is scoped and no text colour is assumed, so it also suits a notebook, light or dark.
_STYLE = """
.tshard { font: 14px/1.45 system-ui, sans-serif; }
.tshard table { border-collapse: collapse; }
.tshard .rows { width: 100%; }
.tshard .rows > * > tr > * {
  padding: 8px 10px; border-bottom: 1px solid #8885; text-align: left; vertical-align: top; }
.tshard .rows > * > tr > .figure { text-align: right; white-space: nowrap; width: 1%; }
.tshard .rows td { overflow-wrap: anywhere; }
.tshard dl {
  display: grid; grid-template-columns: max-content 1fr; gap: 1px 12px; margin: 4px 0; }
.tshard dt { opacity: .7; }
.tshard dd { margin: 0; white-space: pre-wrap; }
.tshard dd, .tshard figure { font: 12.5px/1.6 ui-monospace, monospace; }
.tshard summary { cursor: pointer; opacity: .7; }
.tshard details > div { display: flex; flex-wrap: wrap; gap: 0 32px; }
.tshard figure { margin: 8px 0; overflow-x: auto; max-width: min(100%, 72vw); }
.tshard figure p { margin: 4px 0; }
.tshard figure th { font-weight: normal; opacity: .7; }
.tshard figure th, .tshard figure td { padding: 4px 8px; text-align: center; white-space: nowrap; }
.tshard figure td[style] { color: #111; border: 1px solid #555; }
"""
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
{title}</head><body style="max-width: 1200px; margin: 24px auto; padding: 0 16px">
{body}
</body></html>
"""


class Html(str):
    """Markup, as opposed to text."""


def join(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(part) for part in parts))


def tag(name: str, *children: str, **attributes: str) -> Html:
    """Write `class` as `class_`."""
    shown = "".join(f' {k.rstrip("_")}="{escape(v)}"' for k, v in attributes.items() if v)
    return Html(f"<{name}{shown}>{join(children)}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], figures: Container[int]) -> Html:
    """`figures` are the columns to align right."""

    def row(kind: str, cells: Sequence[str]) -> Html:
        return tag(
            "tr", *(tag(kind, c, class_="figure" * (i in figures)) for i, c in enumerate(cells))
        )

    body = tag("tbody", *(row("td", cells) for cells in rows))
    return tag("table", tag("thead", row("th", header)), body, class_="rows")


def definitions(pairs: Iterable[tuple[str, str]]) -> Html:
    return tag("dl", *(join([tag("dt", term), tag("dd", text)]) for term, text in pairs))


def folded(summary: str, parts: Iterable[str]) -> Html:
    return tag("details", tag("summary", summary), tag("div", *parts))


def fragment(body: Html) -> str:
    return str(join([tag("style", Html(_STYLE)), tag("div", body, class_="tshard")]))


def save(path: str | os.PathLike[str], title: str, body: Html) -> None:
    page = _PAGE.format(title=tag("title", title), body=fragment(join([tag("h1", title), body])))
    Path(path).write_text(page, encoding="utf-8", errors="replace")
