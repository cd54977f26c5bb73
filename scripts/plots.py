"""Draws the docs' plots from the JSON files of the measuring scripts, with a panel for each model.

python scripts/plots.py requests docs/requests.png A.json ... --hardware "..."   of server_speed.py's `whole`
python scripts/plots.py context docs/context.png A.json ... --hardware "..."     of side_by_side.py --context
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

# These have a label and a colour. Any other is left out.
SERVERS = {
    ("selfspec", None): ("selfspec, exact", "#1d4ed8"),
    ("llama-server", None): ("llama.cpp, BF16", "#ea580c"),
    ("selfspec", "4bit"): ("selfspec, 4 bits", "#93c5fd"),
    ("llama-server", "4bit"): ("llama.cpp, Q4_K_M", "#fdba74"),
}
ENTRANTS = {
    "auto": ("selfspec", "#1d4ed8"),
    "off": ("selfspec without speculation", "#93c5fd"),
    "llama.cpp,bf16": ("llama.cpp, bf16", "#ea580c"),
}
MEASURES = {"whole": "whole requests", "decoding": "decoding"}


def draw_requests(figure, races):
    models = list(dict.fromkeys(race["model"] for race in races))
    rows = {(race["model"], row["server"], race["quantize"]): row for race in races for row in race["whole"]}
    figure.set_figheight(4.6)
    grid = figure.subplots(len(MEASURES), len(models), squeeze=False)
    for panels, (measure, name) in zip(grid, MEASURES.items(), strict=True):
        panels[0].set_ylabel(f"{name},\ntokens a second")
        for axes, model in zip(panels, models, strict=True):
            for server, (label, colour) in SERVERS.items():
                bars = axes.bar(label, rows[(model, *server)][measure], color=colour, label=label)
                axes.bar_label(bars, fmt="%.3g", fontsize=8)
            axes.set_xticks([])
    return models


def draw_context(figure, races):
    """Only the entrants that ran in every file are drawn, so that the panels can be compared."""
    panels = figure.subplots(1, len(races), sharex=True, squeeze=False)[0]
    panels[0].set_ylabel("tokens a second")
    for name, (label, colour) in ENTRANTS.items():
        lines = [
            sorted((row["prompt tokens"], row["tokens/s"]) for row in race["rows"] if row["entrant"] == name)
            for race in races
        ]
        if all(lines):
            for axes, points in zip(panels, lines, strict=True):
                axes.plot(*zip(*points, strict=True), marker="o", color=colour, label=label)
                axes.set_xlabel("tokens of context")
    return [race["model"] for race in races]


KINDS = {"requests": draw_requests, "context": draw_context}
options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
options.add_argument("kind", choices=KINDS)
options.add_argument("output", type=Path)
options.add_argument("races", type=Path, nargs="+")
options.add_argument("--hardware", required=True, help="what the races ran on, for the title")
arguments = options.parse_args()

figure = Figure(figsize=(8, 3.2), dpi=110, layout="constrained")
models = KINDS[arguments.kind](figure, [json.loads(file.read_text()) for file in arguments.races])
for axes, model in zip(figure.axes, models, strict=False):
    axes.set_title(model.rpartition("/")[2], fontsize=9)
for axes in figure.axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_ylim(0, 1.12 * axes.dataLim.ymax)
handles, labels = figure.axes[0].get_legend_handles_labels()
figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False, fontsize=9)
figure.suptitle(f"On {arguments.hardware}", fontsize=11)
figure.savefig(arguments.output)
