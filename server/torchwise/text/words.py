"""The names that a text mentions, found without parsing it."""

from __future__ import annotations

import re
import string

_BLANKS = bytes.maketrans(string.punctuation.replace("_", "").encode(), b" " * (len(string.punctuation) - 1))
_DEFINED = re.compile(r"def[ \t]+(\w+)")
_ASSIGNED = re.compile(r"self\.(\w+)[ \t]*[,:=]")
_REGISTERED = re.compile(r"_module\([ \t]*['\"](\w+)")


def words_in(text: str) -> set[str]:
    return set(text.encode("utf-8", "replace").translate(_BLANKS).decode().split())


def definition_word(name: str) -> str:
    """The index entry of a file that defines a function, method or instance attribute called `name`."""
    return f"def {name}"


def defined_names(text: str) -> set[str]:
    return {*_DEFINED.findall(text), *_ASSIGNED.findall(text), *_REGISTERED.findall(text)}


def index_words(text: str) -> set[str]:
    return words_in(text) | set(map(definition_word, defined_names(text)))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
