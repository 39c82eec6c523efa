"""A range test as a plot and as JSON."""

import json
from io import BytesIO
from typing import TYPE_CHECKING

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_text_buckets.callbacks.curve import Curve
from lightning_text_buckets.common.atomic import atomic_write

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
    _write(f"{stem}.json", json.dumps(record).encode())
    picture = BytesIO()
    _plot(curve, suggestion, configured, title).savefig(picture, format="png")
    _write(f"{stem}.png", picture.getvalue())


def _write(url: str, content: bytes) -> None:
    system, path = fsspec.url_to_fs(url)
    if isinstance(system, LocalFileSystem):
        with atomic_write(path) as new:
            new.write_bytes(content)
    else:
        with fsspec.open(url, "wb", expand=False) as file:
            file.write(content)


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
    if suggestion is not None and curve.losses and (fall := smoothed[0] - smoothed.min()):
        # Limit the y axis, or the losses after divergence would hide the decrease.
        axes.set_ylim(min(curve.losses) - 0.1 * fall, smoothed[0] + 0.5 * fall)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower left")
    return figure
