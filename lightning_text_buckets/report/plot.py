"""A report as a picture."""

import math
import os
import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightning_text_buckets.report.findings import Findings
from lightning_text_buckets.report.text import describe_ranks, describe_rows, policy_labels

_MOST_BINS = 128


def plot_report(report: Findings, path: str | os.PathLike[str]) -> None:
    # A bare Figure needs no display, and leaves the user's pyplot alone.
    figure = Figure(figsize=(11, 7), dpi=120, layout="constrained")
    grid = figure.add_gridspec(2, 1)
    above, below = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    above.suptitle(textwrap.fill(describe_rows(report), 110), parse_math=False)
    for name, axes in zip(report.fields, above.subplots(1, len(report.fields), squeeze=False)[0], strict=True):
        _draw_lengths(axes, name, report)
    below.suptitle(f"An epoch on {describe_ranks(report)}")
    _draw_policies(below.subplots(1, 5, sharey=True, width_ratios=[3, 3, 2, 2, 2]), report)
    figure.supxlabel(report.saving, fontsize="medium")
    figure.savefig(path)


def _draw_lengths(axes: Axes, name: str, report: Findings) -> None:
    field = report.fields[name]
    width = math.ceil(len(field.histogram) / _MOST_BINS)
    edges = np.arange(0, len(field.histogram) + width, width)
    axes.stairs(np.add.reduceat(field.histogram, edges[:-1]), edges - 0.5, fill=True, color="tab:blue", alpha=0.7)
    for label, share, style in ("median", 0.5, "-"), ("95%", 0.95, "--"), ("longest", 1, ":"):
        length = field.length_at(share)
        axes.axvline(length, color="0.2", linestyle=style, linewidth=1, label=f"{label}: {length:,}")
    unknown = ", ".join(f"{split} {share:.1%}" for split, share in field.unknown.items())
    axes.set_title(textwrap.fill(f"Unknown tokens: {unknown or 'none'}", 60), fontsize="small", parse_math=False)
    axes.set_xlabel(f"tokens in the {name}", parse_math=False)
    axes.set_ylabel("rows")
    axes.legend(framealpha=1, fontsize="small")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_policies(panels: list[Axes], report: Findings) -> None:
    measures = {
        "step_efficiency": ("Step efficiency\n(higher is faster)", "{:.3f}"),
        "mate_repeat": ("Mate repeat\n(lower is more random)", "{:.2f}"),
        "steps": ("Steps", "{:,.0f}"),
        "largest_batch": ("Largest batch\n(padded tokens)", "{:,.0f}"),
        "distinct_shapes": ("Distinct\nshapes", "{:,.0f}"),
    }
    places = range(len(report.policies))
    colors = ["tab:blue", *["lightsteelblue"] * (len(places) - 2), "0.65"]
    for axes, (measure, (title, form)) in zip(panels, measures.items(), strict=True):
        values = [getattr(summary, measure) for summary in report.policies]
        axes.bar_label(axes.barh(places, values, color=colors), fmt=form, padding=3, fontsize="small")
        axes.set_title(title, fontsize="medium")
        axes.set(xlim=(0, 1.35 * max(*values, 1)), xticks=[])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(places, [textwrap.fill(label, 40) for label in policy_labels(report)], parse_math=False)
    panels[0].invert_yaxis()
