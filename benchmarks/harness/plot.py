"""Draw our lead on every workload."""

import statistics
from pathlib import Path

import numpy as np


def draw_leads(leads: dict[str, list[float]], title: str, path: Path) -> None:
    """Save an SVG with a line for each family: a dot for each workload, and a bar at their geometric mean."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1.1 + 0.36 * len(leads)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="0.4", linewidth=1)
    for line, values in enumerate(leads.values()):
        spread = np.linspace(-0.2, 0.2, len(values))
        colours = ["tab:blue" if value >= 1 else "tab:orange" for value in values]
        axes.scatter(values, line + spread, s=20, c=colours, linewidths=0)
        axes.vlines(statistics.geometric_mean(values), line - 0.35, line + 0.35, color="black")
    labels = [f"{family}  {statistics.geometric_mean(values):.1f}x" for family, values in leads.items()]
    axes.set_yticks(range(len(leads)), labels)
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Fastest peer's time over fastnorm's (dot: a workload; bar: geometric mean)")
    axes.set_title(title, loc="left", fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and nothing depends on the date, so that the file is small and so are its diffs.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastnorm"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
