"""Draws the docs' plots from the files that `side_by_side.py --json` wrote, with a panel for each file.

python scripts/plots.py models docs/models.png A.json B.json --hardware "..."      a bar for each entrant
python scripts/plots.py context docs/context.png A.json B.json --hardware "..."    speed against context

Only the entrants that ran in every file are drawn, so that the panels can be compared.
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

# These entrants have a label and a colour. Any other is left out.
ENTRANTS = {
    "auto": ("selfspec", "#1d4ed8"),
    "off": ("selfspec without speculation", "#93c5fd"),
    "llama.cpp,bf16": ("llama.cpp, bf16", "#ea580c"),
    "stock,float32": ("transformers, float32", "#6b7280"),
}


def draw_bar(axes, rows, label, colour):
    bars = axes.bar(label, rows[0]["tokens/s"], color=colour, label=label)
    axes.bar_label(bars, fmt="%.1f")
    axes.set_xticks([])


def draw_line(axes, rows, label, colour):
    rows = sorted(rows, key=lambda row: row["prompt tokens"])
    lengths = [row["prompt tokens"] for row in rows]
    speeds = [row["tokens/s"] for row in rows]
    axes.plot(lengths, speeds, marker="o", color=colour, label=label)
    axes.set_xlabel("tokens of context")


def rows_of(race, entrant):
    return [row for row in race["rows"] if row["entrant"] == entrant]


KINDS = {"models": draw_bar, "context": draw_line}
options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
options.add_argument("kind", choices=KINDS)
options.add_argument("output", type=Path)
options.add_argument("races", type=Path, nargs="+")
options.add_argument("--hardware", required=True, help="what the races ran on, for the title")
arguments = options.parse_args()

races = [json.loads(file.read_text()) for file in arguments.races]
entrants = [name for name in ENTRANTS if all(rows_of(race, name) for race in races)]
draw = KINDS[arguments.kind]

figure = Figure(figsize=(8, 3.2), dpi=110, layout="constrained")
panels = figure.subplots(1, len(races), sharex=True, squeeze=False)[0]
for axes, race in zip(panels, races, strict=True):
    for name in entrants:
        draw(axes, rows_of(race, name), *ENTRANTS[name])
    axes.set_title(race["model"].rpartition("/")[2], fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_ylim(0, 1.1 * axes.dataLim.ymax)
panels[0].set_ylabel("tokens a second")
handles, labels = panels[0].get_legend_handles_labels()
figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False, fontsize=9)
figure.suptitle(f"On {arguments.hardware}", fontsize=11)
figure.savefig(arguments.output)
