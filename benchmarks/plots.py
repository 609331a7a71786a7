"""Draws the plots in docs/ from the tables in those pages, so that the two always agree."""

import re
from pathlib import Path

import numpy as np
from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {
    "one large batch": "#8c8c8c",
    "stock accumulation": "#d55e00",
    "accumulated=True": "#0072b2",
    "GroupNormalization": "#009e73",
    "recompute=True": "#004a75",
    "renorm=True": "#cc79a7",
    "pieces, accumulated=True": "#0072b2",
}
MARKERS = {
    "one large batch": "s",
    "stock accumulation": "v",
    "recompute=True": "o",
    "pieces, accumulated=True": "D",
}
LABELS = {
    "one large batch": "stock, whole batch",
    "recompute=True": "ours, recomputed",
    "pieces, accumulated=True": "ours, in pieces",
}


def draw(path, title, groups):
    """A group maps each method to its mean and deviation."""
    figure, axis = pyplot.subplots(figsize=(10, 3.6), layout="constrained")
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
    axis.set_ylabel("test accuracy on Fashion-MNIST, %")
    figure.savefig(path, dpi=110)


def read_rows(page, first_heading):
    """Returns the rows of the first table that starts so, each as a dict by heading."""
    text = (DOCS / page).read_text().replace("`", "")
    lines = re.search(rf"^\| {first_heading} (\|.*\n)+", text, re.MULTILINE).group().splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(headings, row)) for row in rows]


def read_table(first_heading, label):
    """Returns the groups in a table of the study. `label` formats a row's first cells."""
    return {
        label.format(*row.values()): {
            k: tuple(map(float, v.split("±"))) for k, v in row.items() if "±" in v
        }
        for row in read_rows("study.md", first_heading)
    }


def draw_result(path):
    rows = read_rows("study.md", "task")
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    figure, axes = pyplot.subplots(1, len(tasks), figsize=(10, 3.8), layout="constrained")
    for axis, task in zip(axes, tasks):
        for row in (row for row in rows if row["task"] == task and row["way"] in MARKERS):
            mean, deviation = map(float, row["score"].split("±"))
            way, style = row["way"], {"markersize": 9, "capsize": 3, "linestyle": ""}
            style |= {"marker": MARKERS[way], "color": COLOURS[way], "label": LABELS.get(way, way)}
            axis.errorbar(float(row["peak MB"]), mean, deviation, **style)
        axis.set(title=task, xlabel="peak of a step's tensors, MB", ylabel="test score, %")
        axis.set_xlim(left=0)
        axis.spines[["top", "right"]].set_visible(False)
        axis.legend(frameon=False, loc="lower right", fontsize=9)
    figure.savefig(path, dpi=110)


def main():
    accumulation = read_table(r"network \| K × rows \| optimizer", "{0}\n{1} rows")
    accumulation = {re.sub(r", \d+ layers", "", name): row for name, row in accumulation.items()}
    draw(DOCS / "accumulation.png", "Accumulating small micro-batches", accumulation)
    draw_result(DOCS / "result.png")


if __name__ == "__main__":
    main()
