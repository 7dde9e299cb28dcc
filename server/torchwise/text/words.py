"""The names that a text mentions, found without parsing it."""

from __future__ import annotations

import re
import string

from torchwise.text.scanner import STRING

_BLANKS = bytes.maketrans(string.punctuation.replace("_", "").encode(), b" " * (len(string.punctuation) - 1))
_COMMENT_OR_STRING = re.compile(rf"#[^\r\n]*|{STRING}", re.DOTALL)
_FUNCTION = re.compile(r"def[ \t]+(\w+)")
_CLASS = re.compile(r"class[ \t]+(\w+)(?:[^(:\n]*\(([^:]{0,400}))?")
_STAR_IMPORT = re.compile(r"from[ \t]+([\w.]+)[ \t]+import[ \t]*\*")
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


def base_word(name: str) -> str:
    """The index entry of a file in which a class inherits from one called `name`."""
    return f"base {name}"


def star_word(*, leaves_package: bool) -> str:
    """The index entry of a file with a star import, or with one of anything but its own package's modules."""
    return "from elsewhere import *" if leaves_package else "import *"


def defining_words(text: str) -> set[str]:
    attributes = {name for pattern in _ATTRIBUTES for name in pattern.findall(text)}
    return {*map(definition_word, (*attributes, *_FUNCTION.findall(text))), *map(attribute_word, attributes)}


def index_words(text: str) -> set[str]:
    starred = _STAR_IMPORT.findall(text) if "*" in text else ()
    stars = [star_word(leaves_package=False)] * bool(starred)
    stars += [star_word(leaves_package=True)] * any(not each.startswith(".") or each[1:2] == "." for each in starred)
    headers = _CLASS.findall(text)
    bases = (base_word(name) for _, listed in headers for name in re.findall(r"\w+", listed))
    return {*words_in(text), *defining_words(text), *(class_word(name) for name, _ in headers), *bases, *stars}


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _unless_prose(match: re.Match[str]) -> str:
    token, start = match[0], match.start()
    is_docstring = token.startswith(('"""', "'''")) and match.string[max(start - 1, 0) : start] in " \t\n"
    return "" if is_docstring or token[0] == "#" else token
