"""Draws the plots in docs/ from the tables in docs/study.md, so that the two always agree."""

import re
from pathlib import Path

import numpy as np
from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {
    "one large batch": "#8c8c8c",
    "stock": "#d55e00",
    "stock accumulation": "#d55e00",
    "stock, synchronized": "#e6b566",
    "keras_syncbn": "#8fc7ee",
    "accumulated=True": "#0072b2",
    "synchronized=True": "#0072b2",
    "GroupNormalization": "#009e73",
    "renorm=True": "#cc79a7",
}


def draw(path, panels):
    """`panels` maps a title to groups, and a group maps each method to its mean and deviation."""
    figure, axes = pyplot.subplots(
        1, len(panels), figsize=(10, 3.6), layout="constrained", sharey=True, squeeze=False
    )
    for axis, (title, groups) in zip(axes[0], panels.items()):
        methods = list(next(iter(groups.values())))
        width = 0.85 / len(methods)
        for place, method in enumerate(methods):
            means, deviations = np.transpose([group[method] for group in groups.values()])
            centers = np.arange(len(groups)) + (place - (len(methods) - 1) / 2) * width
            style = {"yerr": deviations, "label": method, "color": COLOURS.get(method)}
            axis.bar_label(axis.bar(centers, means, width, **style), fmt="%.0f", size=9)
        axis.set(title=title, xticks=range(len(groups)), xticklabels=list(groups), ylim=(0, 100))
        axis.spines[["top", "right"]].set_visible(False)
        axis.legend(loc="upper center", ncols=len(methods), frameon=False, fontsize=8)
    axes[0, 0].set_ylabel("test accuracy on Fashion-MNIST, %")
    figure.savefig(path, dpi=110)


def read_table(first_heading, label):
    """Returns the groups in the first table that starts so. `label` formats a row's first cells."""
    text = (DOCS / "study.md").read_text().replace("`", "")
    lines = re.search(rf"^\| {first_heading} (\|.*\n)+", text, re.MULTILINE).group().splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {
        label.format(*row): {
            heading: tuple(map(float, cell.split("±")))
            for heading, cell in zip(headings, row)
            if "±" in cell
        }
        for row in rows
    }


def only(groups, *methods):
    return {name: {method: group[method] for method in methods} for name, group in groups.items()}


def main():
    accumulation = read_table("network", "{0}\n{1} rows")
    accumulation = {re.sub(r", \d+ layers", "", name): row for name, row in accumulation.items()}
    replicas = read_table("rows on each replica", "{1} shards\n{0} rows each")
    draw(DOCS / "accumulation.png", {"Accumulating small micro-batches": accumulation})
    draw(DOCS / "replicas.png", {"Four replicas": replicas})
    skewed = {name: group for name, group in replicas.items() if "skewed" in name}
    compared = "one large batch", "stock accumulation", "accumulated=True"
    panels = {
        "Accumulating small micro-batches": only(accumulation, *compared),
        "Four replicas that see different labels": only(skewed, "stock", "synchronized=True"),
    }
    draw(DOCS / "result.png", panels)


if __name__ == "__main__":
    main()
