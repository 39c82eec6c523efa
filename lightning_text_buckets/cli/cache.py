"""``ltb-cache``: list what the cache holds, and prune it."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

import hydra
from omegaconf import DictConfig
from rich.filesize import decimal

from lightning_text_buckets.cli.commands.errors import FULL_ERROR, short_errors
from lightning_text_buckets.cli.commands.tables import print_table
from lightning_text_buckets.store.cache import Cache
from lightning_text_buckets.store.inventory import Listed, list_entries, prune

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_BYTES = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_BYTES |= {"KB": 10**3, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def main() -> None:
    with short_errors("ltb-cache"):
        os.environ[FULL_ERROR] = "1"  # so that Hydra's errors too come here
        hydra.main("pkg://lightning_text_buckets.conf", "cache", version_base="1.3")(_run)()


def _run(config: DictConfig) -> None:
    older_than = _amount("older_than", config.older_than, _SECONDS)
    max_size = _amount("max_size", config.max_size, _BYTES)
    if not isinstance(config.prune, bool):
        raise ValueError(f"prune must be true or false, got {config.prune!r}")
    if config.prune and older_than is None and max_size is None:
        raise ValueError(
            "prune=true needs older_than= or max_size=. To remove all that is not in use, give max_size=0."
        )
    cache = Cache(None if config.cache_dir is None else str(config.cache_dir))
    if config.cache_dir is not None and not cache.directory.is_dir():
        raise ValueError(f"cache_dir={cache.directory} is not a folder.")

    entries = list_entries(cache)
    chosen = prune(cache, older_than=older_than, max_size=max_size, dry_run=not config.prune)
    states = {entry.path: "in use" for entry in entries if entry.in_use}
    states |= {entry.path: "removed" if config.prune else "to remove" for entry in chosen}
    if entries:
        header = ("Last use", "Size", "State", "Content", "Corpus")
        print_table([header, *(_row(group, states.get(group[0].path, "")) for group in _grouped(entries, states))])
    if config.prune:
        print(f"Removed {_total(chosen)}.")
        entries = [entry for entry in entries if states.get(entry.path) != "removed"]
    elif chosen:
        print(f"prune=true would remove {_total(chosen)}.")
    print(f"{cache.directory} holds {_total(entries)}.")


def _amount(key: str, value: object, units: Mapping[str, int]) -> int | None:
    if value is None:
        return None
    if str(value) == "0":
        return 0
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(\w+)", str(value))
    if not found or found[2] not in units:
        raise ValueError(f"{key} must be a number and one of the units {', '.join(units)}, got {value!r}")
    return round(float(found[1]) * units[found[2]])


def _grouped(entries: Sequence[Listed], states: Mapping[Path, str]) -> list[list[Listed]]:
    """The entries that would read alike, such as the units of a split, by the last use of each group."""
    groups = defaultdict[tuple[str, str, str | None], list[Listed]](list)
    for entry in entries:
        groups[entry.content, entry.corpus, states.get(entry.path)].append(entry)
    return sorted(groups.values(), key=lambda group: group[-1].last_use)


def _row(group: Sequence[Listed], state: str) -> list[str]:
    entry = group[-1]
    content = f"{entry.content} ({len(group):,} entries)" if group[1:] else entry.content
    last_use = f"{datetime.fromtimestamp(entry.last_use):%Y-%m-%d %H:%M}"
    # A name could hold a line break, or a code for the terminal.
    names = [name if name.isprintable() else repr(name) for name in (content, entry.corpus or "(not recorded)")]
    return [last_use, decimal(sum(each.size for each in group)), state, *names]


def _total(entries: Sequence[Listed]) -> str:
    return f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'}, {decimal(sum(e.size for e in entries))}"


if __name__ == "__main__":
    main()
