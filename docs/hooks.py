"""Lets MkDocs build pages that are written to be read in the repository too."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
SHARED_ENTRY = re.compile(r"^    (\w+(?:, \w+)+): (.*(?:\n {8}.*)*)", re.MULTILINE)


def on_files(files, config):
    """The README is the first page, and the files that pages link to come along."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme.replace("](LICENSE)", "](LICENSE.txt)")))
    files.append(File.generated(config, "LICENSE.txt", abs_src_path=str(ROOT / "LICENSE")))
    for script in ROOT.glob("examples/*.py"):
        files.append(File.generated(config, f"examples/{script.name}", abs_src_path=str(script)))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](../examples/", "](examples/")


class SharedDescriptions(griffe.Extension):
    """A docstring may describe several arguments in one entry, and griffe wants an entry for each."""

    def on_instance(self, *, obj, **_):
        if obj.docstring is not None:
            obj.docstring.value = SHARED_ENTRY.sub(_entry_for_each, obj.docstring.value).replace("::\n", ":\n")


def _entry_for_each(match):
    first, *others = match[1].split(", ")
    return "\n".join([f"    {first}: {match[2]}", *(f"    {name}: See `{first}`." for name in others)])
