"""The report as users get it."""

import os

from rich.console import RenderableType

from lightning_text_buckets.report.findings import Findings
from lightning_text_buckets.report.text import as_text, tabulate_report


class Report(Findings):
    """What ``data.report()`` returns. Print it, or :meth:`plot` it."""

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the lengths and the policies into an image file, such as ``report.png``."""
        from lightning_text_buckets.report.plot import plot_report  # matplotlib is slow to import

        plot_report(self, path)

    def __rich__(self) -> RenderableType:
        return tabulate_report(self)

    def __repr__(self) -> str:
        return as_text(self)
