"""The names that a text mentions, found without parsing it."""

from __future__ import annotations

import re
import string

from torchwise.text.scanner import STRING

_BLANKS = bytes.maketrans(string.punctuation.replace("_", "").encode(), b" " * (len(string.punctuation) - 1))
_COMMENT_OR_STRING = re.compile(rf"#[^\r\n]*|{STRING}", re.DOTALL)
_FUNCTION = re.compile(r"def[ \t]+(\w+)")
_CLASS = re.compile(r"class[ \t]+(\w+)")
_ATTRIBUTES = (
    re.compile(r"self\.(\w+)[ \t]*[,:=]"),
    re.compile(r"_module\([ \t]*['\"](\w+)"),
    re.compile(r"property\s[\s@\w.]{0,200}?def[ \t]+(\w+)"),
)


def words_in(text: str) -> set[str]:
    """Comments and docstrings do not count."""
    code = _COMMENT_OR_STRING.sub(_unless_prose, text)
    return set(code.encode("utf-8", "replace").translate(_BLANKS).decode().split())


def definition_word(name: str) -> str:
    """The index entry of a file that defines a function, method or instance attribute called `name`."""
    return f"def {name}"


def attribute_word(name: str) -> str:
    """The index entry of a file that defines an instance attribute or a property called `name`."""
    return f"self {name}"


def class_word(name: str) -> str:
    """The index entry of a file that defines a class called `name`."""
    return f"class {name}"


def defining_words(text: str) -> set[str]:
    attributes = {name for pattern in _ATTRIBUTES for name in pattern.findall(text)}
    return {*map(definition_word, (*attributes, *_FUNCTION.findall(text))), *map(attribute_word, attributes)}


def index_words(text: str) -> set[str]:
    return {*words_in(text), *defining_words(text), *map(class_word, _CLASS.findall(text))}


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _unless_prose(match: re.Match[str]) -> str:
    token, start = match[0], match.start()
    is_docstring = token.startswith(('"""', "'''")) and match.string[max(start - 1, 0) : start] in " \t\n"
    return "" if is_docstring or token[0] == "#" else token
