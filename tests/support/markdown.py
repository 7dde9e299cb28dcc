"""Reads tests that are written as Markdown: each `##` section is one test, made of fenced blocks."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

_SECTION = re.compile(
    r"^````?py ?([^\n]*)\n(.*?)^````?$|^## ([^\n]*)|^([A-Z][\w -]*): ([^\n]*)", re.MULTILINE | re.DOTALL
)


@dataclass
class Section:
    file: Path
    title: str
    #: By the label after "py". A block without one is "main.py".
    blocks: dict
    #: Lines of the form "Key: value" outside the blocks.
    fields: dict
    #: The file's first section, which has no title.
    head: "Section | None" = None


def read_sections(file):
    head = section = Section(file, "", {}, {})
    sections = []
    for label, code, title, key, value in _SECTION.findall(file.read_text(encoding="utf-8")):
        if title:
            sections.append(section := Section(file, title, {}, {}, head))
        elif key:
            section.fields[key] = value
        else:
            name = label or "main.py"
            assert name not in section.blocks, f"{file}: two blocks named {name} under {section.title!r}"
            section.blocks[name] = code
    return sections


def sections_in(folder):
    files = sorted(Path(folder).glob("*.md"))
    return [pytest.param(each, id=f"{file.stem}: {each.title}") for file in files for each in read_sections(file)]


def project_files(section):
    """The section's files, by path. The head's `prelude` block starts each, unless it has its own imports of torch."""
    prelude = section.head.blocks.get("prelude", "") if section.fields.get("Prelude") != "none" else ""
    files = {name: code for name, code in section.blocks.items() if name.endswith(".py")}
    return {
        name: code if re.search(r"^(import|from) torch\b", code, re.M) else prelude + code
        for name, code in files.items()
    }
