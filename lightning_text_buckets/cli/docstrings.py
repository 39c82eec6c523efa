"""The embedded corpus: real text that every machine has, in the docstrings of the standard library."""

import ast
import sysconfig
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_PACKAGES = (
    "_pydecimal",
    "asyncio",
    "email",
    "http",
    "imaplib",
    "importlib",
    "ipaddress",
    "logging",
    "mailbox",
    "multiprocessing",
    "tarfile",
    "unittest",
    "xml",
)


def docstrings(held_out: bool | None = None) -> list[dict[str, str]]:
    """Rows of a docstring (``text``), its package (``label``) and the words of its function's ``name``.

    Args:
        held_out: True for a tenth of the rows, False for the others, None for all.
    """
    return [row for row in _all_rows() if held_out in (None, zlib.crc32(row["text"].encode()) % 10 == 0)]


@cache
def _all_rows() -> list[dict[str, str]]:
    library = Path(sysconfig.get_path("stdlib"))
    # By text, so that a docstring that is repeated cannot be both trained and validated on.
    rows = {
        text: {"text": text, "label": package.removeprefix("_py"), "name": " ".join(name.replace("_", " ").split())}
        for package in _PACKAGES
        for file in sorted([*library.glob(f"{package}.py"), *library.glob(f"{package}/**/*.py")])
        if "test" not in file.relative_to(library).parts
        for name, text in _documented(file)
    }
    if not rows:
        raise FileNotFoundError(f"{library} holds no Python source to take docstrings from; choose other data=")
    return list(rows.values())


def _documented(file: Path) -> Iterator[tuple[str, str]]:
    """Each function's name and docstring. The source is parsed, so nothing is imported."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.strip("_"):
            words = (ast.get_docstring(node) or "").split()
            if words:
                yield node.name, " ".join(words).encode(errors="replace").decode()
