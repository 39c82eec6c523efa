"""Lets MkDocs build pages that are written to be read in the repository too."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
SHARED_ENTRY = re.compile(r"^    (\w+(?:, \w+)+): (.*(?:\n {8}.*)*)", re.MULTILINE)
ARGS = re.compile(r"^Args:(\n {4}.*)+", re.MULTILINE)
ENTRY = re.compile(r"^    (\w+): .*(?:\n {8}.*)*", re.MULTILINE)
POINTER_TO_THE_BASE = re.compile(r"^The other arguments are those of .*", re.MULTILINE)


def on_files(files, config):
    """The README is the first page, and the files that pages link to come along."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme.replace("](LICENSE)", "](LICENSE.txt)")))
    files.append(File.generated(config, "CHANGELOG.md", abs_src_path=str(ROOT / "CHANGELOG.md")))
    files.append(File.generated(config, "LICENSE.txt", abs_src_path=str(ROOT / "LICENSE")))
    for script in ROOT.glob("examples/*.py"):
        files.append(File.generated(config, f"examples/{script.name}", abs_src_path=str(script)))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](../examples/", "](examples/")


class SharedDescriptions(griffe.Extension):
    """Gives each argument an entry, where a docstring describes several in one, or leaves some to a base class."""

    def on_instance(self, *, obj, **_):
        if obj.docstring is not None:
            obj.docstring.value = SHARED_ENTRY.sub(_entry_for_each, obj.docstring.value).replace("::\n", ":\n")

    def on_package(self, *, pkg, **_):
        for cls in _classes(pkg):
            if cls.docstring is not None and "__init__" in cls.members:
                _describe_inherited_arguments(cls)


def _classes(module):
    for member in module.members.values():
        if not member.is_alias and member.is_module:
            yield from _classes(member)
        elif not member.is_alias and member.is_class:
            yield member


def _describe_inherited_arguments(cls):
    described, inherited = _entries(cls), {}
    for base in reversed(cls.mro()):
        inherited |= _entries(base) | _entries(base.members.get("__init__"))
    names = [parameter.name for parameter in cls.parameters if parameter.name not in described]
    if added := "".join(f"\n{inherited[name]}" for name in names if name in inherited):
        text = POINTER_TO_THE_BASE.sub("", cls.docstring.value) + ("" if described else "\n\nArgs:")
        end = ARGS.search(text).end() if described else len(text)
        cls.docstring.value = text[:end] + added + text[end:]


def _entries(obj):
    section = obj is not None and obj.docstring and ARGS.search(obj.docstring.value)
    return {entry[1]: entry[0] for entry in ENTRY.finditer(section[0])} if section else {}


def _entry_for_each(match):
    first, *others = match[1].split(", ")
    return "\n".join([f"    {first}: {match[2]}", *(f"    {name}: See `{first}`." for name in others)])
