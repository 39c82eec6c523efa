"""A range test as a plot and as JSON."""

import json
from typing import TYPE_CHECKING

import fsspec

from lightning_text_buckets.callbacks.curve import Curve

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VERSION = 1


def save_curve(stem: str, curve: Curve, *, rule: str, suggestion: float | None, configured: float, title: str) -> None:
    """Write ``stem.json`` and ``stem.png``, on any file system that Lightning logs to."""
    record = {
        "version": VERSION,
        "rule": rule,
        "suggestion": suggestion,
        "configured": configured,
        "lr": curve.rates,
        "loss": curve.losses,
        "smoothed_loss": curve.smoothed().tolist(),
        "targets": curve.targets,
    }
    with fsspec.open(f"{stem}.json", "w", expand=False) as file:
        json.dump(record, file)
    with fsspec.open(f"{stem}.png", "wb", expand=False) as file:
        _plot(curve, suggestion, configured, title).savefig(file, format="png")


def _plot(curve: Curve, suggestion: float | None, configured: float, title: str) -> "Figure":
    from matplotlib.figure import Figure  # slow to import, and only rank 0 needs it

    figure = Figure(figsize=(7.5, 4.5), dpi=120, layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Learning rate", ylabel="Loss per target")
    axes.set_title(title, fontsize=11, wrap=True)
    smoothed = curve.smoothed()
    axes.plot(curve.rates, curve.losses, ".", color="tab:blue", alpha=0.35, label="each step")
    axes.plot(curve.rates, smoothed, color="tab:blue", linewidth=2, label="smoothed")
    axes.axvline(configured, color="gray", linestyle=":", label=f"configured: {configured:g}")
    if suggestion is not None:
        axes.axvline(suggestion, color="tab:red", label=f"suggested: {suggestion:g}")
        # Limit the y axis, or the losses after divergence would hide the decrease.
        fall = smoothed[0] - smoothed.min()
        axes.set_ylim(min(curve.losses) - 0.1 * fall, smoothed[0] + 0.5 * fall)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower left")
    return figure
