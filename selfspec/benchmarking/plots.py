"""Bar charts of results."""

import importlib.util
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from selfspec.errors import SelfSpecError
from selfspec.quoting import printable
from selfspec.system.atomic import write_files

FORMATS = (".png", ".svg", ".pdf")
STRONG, WEAK = "#2563eb", "#b6bfcc"


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def check_can_plot(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise SelfSpecError(f"Cannot plot to {path}. Use one of: {', '.join(FORMATS)}.")
    if not can_plot():
        raise SelfSpecError("A plot needs matplotlib: pip install matplotlib")


def plot_bars(
    path: Path,
    bars: Mapping[str, float],
    *,
    title: str,
    unit: str,
    line: tuple[str, float],
    marks: tuple[str, Sequence[float]] | None = None,
) -> None:
    """Bars of `auto` stand out. `line` is a labelled reference, and `marks` a labelled second value for each bar."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1.5 + 0.34 * len(bars)), dpi=130, layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(
        list(bars), list(bars.values()), color=[STRONG if name.startswith("auto") else WEAK for name in bars]
    )
    axes.bar_label(drawn, fmt="%.3g", padding=8, bbox={"facecolor": "white", "edgecolor": "none", "pad": 1})
    axes.axvline(line[1], color="black", linestyle=":", label=line[0])
    if marks:
        axes.scatter(marks[1], range(len(bars)), marker="|", s=160, color="#ea580c", label=marks[0])
    axes.set_title(printable(title), loc="left", fontsize=10, parse_math=False)
    axes.set_xlabel(unit)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(image := io.BytesIO(), format=path.suffix[1:].lower())
    write_files(path.parent, {path.name: image.getvalue()})
