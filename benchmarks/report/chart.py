"""The chart: a row of panels for each job, a panel for each metric, a bar for each reader."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.readers import is_ours
from benchmarks.report.results import Metric, Result, grouped, metrics_in

OURS, PEERS = "#0969da", "#afb8c1"


def draw(results: list[Result], path: Path) -> None:
    settings = grouped(results, "setting")
    rows = {
        job if len(settings) == 1 else f"{setting}\n{job}": chosen
        for setting, in_setting in settings.items()
        for job, chosen in grouped(in_setting, "job").items()
    }
    metrics, heights = metrics_in(results), [len(chosen) for chosen in rows.values()]
    # Text stays text, and ids are fixed, so that the same results give the same small file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "distread", "font.size": 9}):
        size = 1.6 + 2 * len(metrics), 0.5 + 0.2 * sum(heights) + 0.4 * len(rows)
        figure = Figure(figsize=size, layout="constrained")
        figure.suptitle(f"{results[0]['setting']}: shorter is better" if len(settings) == 1 else "")
        grid = figure.subplots(len(rows), len(metrics), squeeze=False, height_ratios=heights)
        for panels, (title, chosen) in zip(grid, rows.items(), strict=True):
            for panel, metric in zip(panels, metrics, strict=True):
                _bars(panel, metric, chosen)
            panels[0].set_yticks(range(len(chosen)), [each["reader"] for each in chosen])
            panels[0].set_title(f"{title}: seconds", loc="left", fontsize=9, fontweight="bold")
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _bars(panel: Axes, metric: Metric, results: list[Result]) -> None:
    values = [each.get(metric.key, 0) for each in results]
    labels = [
        metric.show(each[metric.key]) if metric.key in each else "failed" * ("error" in each)
        for each in results
    ]
    colours = [OURS if is_ours(each["reader"]) else PEERS for each in results]
    panel.bar_label(panel.barh(range(len(results)), values, color=colours), labels, padding=3, fontsize=8)
    panel.set_title(metric.title, loc="left", fontsize=9)
    panel.set(xticks=[], yticks=[], xlim=(0, 1.4 * max(values) or 1), ylim=(len(results) - 0.5, -0.5))
    panel.spines[["top", "right", "bottom"]].set_visible(False)
