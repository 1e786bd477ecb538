"""Amounts and tables."""

from collections.abc import Sequence
from html import escape

Rows = Sequence[Sequence[str]]  # the first is the heading


def with_prefix(amount: float, unit: str) -> str:
    """Such as "2.1 GFLOP" or "35 us"."""
    prefixes = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")) if unit != "s" else ()
    for scale, prefix in (*prefixes, (1, ""), (1e-3, "m"), (1e-6, "u"), (1e-9, "n")):
        if abs(amount) >= scale:
            return f"{amount / scale:.{1 if abs(amount) < 100 * scale else 0}f} {prefix}{unit}"
    return f"0 {unit}"


def table(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def notebook_html(*parts: str | Rows) -> str:
    """Paragraphs and tables. The classes keep a notebook from reading dollar signs as mathematics."""

    def row(cells: Sequence[str], tag: str) -> str:
        def style(cell: str) -> str:
            return "text-align: left" + ("; white-space: nowrap" if len(cell) < 30 else "")

        return "<tr>" + "".join(f'<{tag} style="{style(c)}">{escape(c)}</{tag}>' for c in cells) + "</tr>"

    def html(part: str | Rows) -> str:
        if isinstance(part, str):
            return f'<p style="white-space: pre-wrap">{escape(part)}</p>'
        body = "".join(row(cells, "td") for cells in part[1:])
        return f'<table style="table-layout: auto"><thead>{row(part[0], "th")}</thead><tbody>{body}</tbody></table>'

    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(html, filter(None, parts)))}</div>'
