"""How the reports of `audit` and `advise` are shown. A layer's name always stays text."""

import html
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Table = Sequence[Sequence[str]]  # The first row has the headings.


def as_text(table: Table) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
    )


def as_html(table: Table, text: str) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = "".join(line("td" if place else "th", cells) for place, cells in enumerate(table))
    # The classes keep notebooks from reading dollar signs as mathematics.
    classes = 'class="tex2jax_ignore mathjax_ignore"'
    return f"<table {classes}>{rows}</table><pre {classes}>{html.escape(text)}</pre>"


def panels(names: Sequence[str], count: int) -> tuple["Figure", Sequence["Axes"]]:
    """Makes a figure with panels side by side, which have a line for each layer."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("`plot` needs matplotlib: install keras-syncbn[plot].") from error
    size = (9, 1.2 + 0.28 * len(names))
    figure, (axes,) = pyplot.subplots(
        1, count, sharey=True, squeeze=False, figsize=size, layout="constrained"
    )
    axes[0].set_yticks(range(len(names)), names, parse_math=False, usetex=False)
    axes[0].invert_yaxis()
    return figure, axes
