"""Draws the docs' plots from the files that `side_by_side.py --json` wrote.

python scripts/plots.py models docs/models.png A.json B.json      a group of bars for each file
python scripts/plots.py context docs/context.png A.json B.json    a panel for each: speed against context
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

# The entrants that are drawn. Any other is left out.
ENTRANTS = {
    "auto": ("selfspec", "#1d4ed8"),
    "off": ("selfspec without speculation", "#93c5fd"),
    "llama.cpp,bf16": ("llama.cpp, bf16", "#ea580c"),
    "stock,float32": ("transformers, float32", "#6b7280"),
}


def draw_bars(axes, rows):
    rows = sorted(rows, key=lambda row: list(ENTRANTS).index(row["entrant"]))
    labels, colours = zip(*(ENTRANTS[row["entrant"]] for row in rows), strict=True)
    axes.bar_label(axes.bar(labels, [row["tokens/s"] for row in rows], color=colours, label=labels), fmt="%.0f")
    axes.set_xticks([])
    axes.margins(y=0.1)


def draw_lines(axes, rows):
    for name, (label, colour) in ENTRANTS.items():
        if points := sorted((row["prompt tokens"], row["tokens/s"]) for row in rows if row["entrant"] == name):
            axes.plot(*zip(*points, strict=True), marker="o", color=colour, label=label)
    axes.set_xlabel("tokens of context")
    axes.set_ylim(bottom=0)


KINDS = {"models": draw_bars, "context": draw_lines}
options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
options.add_argument("kind", choices=KINDS)
options.add_argument("output", type=Path)
options.add_argument("races", type=Path, nargs="+")
arguments = options.parse_args()

figure = Figure(figsize=(8, 3), dpi=110, layout="constrained")
legend = {}
for axes, file in zip(figure.subplots(1, len(arguments.races), squeeze=False)[0], arguments.races, strict=True):
    race = json.loads(file.read_text())
    KINDS[arguments.kind](axes, [row for row in race["rows"] if row["entrant"] in ENTRANTS])
    axes.set_title(race["model"].rpartition("/")[2], fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
figure.axes[0].set_ylabel("tokens a second")
figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False, fontsize=9)
figure.savefig(arguments.output)
