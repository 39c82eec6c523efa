"""A report for the terminal."""

import io

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from lightning_text_buckets.report.findings import Findings
from lightning_text_buckets.store.table import describe_counts


def tabulate_report(report: Findings) -> Group:
    lengths = _table("field", "min", "median", "95%", "max", "unknown tokens")
    for name, field in report.fields.items():
        quantiles = (f"{field.length_at(share):,}" for share in (0, 0.5, 0.95, 1))
        unknown = "\n".join(f"{split} {share:.2%}" for split, share in field.unknown.items())
        lengths.add_row(Text(name), *quantiles, Text(unknown or "none"))

    policies = _table("policy", "steps", "step\nefficiency", "mate\nrepeat", "largest\nbatch", "distinct\nshapes")
    for summary, label in zip(report.policies, policy_labels(report), strict=True):
        shares = f"{summary.step_efficiency:.3f}", f"{summary.mate_repeat:.2f}"
        counts = f"{summary.largest_batch:,}", f"{summary.distinct_shapes:,}"
        style = "bold" if summary is report.policies[0] else None
        policies.add_row(Text(label), f"{summary.steps:,}", *shares, *counts, style=style)

    # Names come from the user, and Text keeps them from being read as markup.
    heading = Text(f"\nAn epoch on {describe_ranks(report)}:")
    return Group(Text(describe_rows(report)), lengths, heading, policies, Text(f"\n{report.saving}"))


def as_text(report: Findings) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=100, color_system=None, force_jupyter=False).print(tabulate_report(report))
    return buffer.getvalue().rstrip()


def describe_rows(report: Findings) -> str:
    filtered = describe_counts(report.dropped | report.truncated)
    filtered += f", {report.tokens_lost:,} tokens lost" * bool(report.tokens_lost)
    return f"{report.rows:,} training rows; {filtered or 'none dropped or truncated'}."


def describe_ranks(report: Findings) -> str:
    return "1 rank" if report.world_size == 1 else f"{report.world_size} ranks"


def policy_labels(report: Findings) -> list[str]:
    chosen, *others, random = (summary.name for summary in report.policies)
    return [f"{chosen}, yours", *others, f"{random}, random"]


def _table(first: str, *numbers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for header in numbers:
        table.add_column(header, justify="right")
    return table
