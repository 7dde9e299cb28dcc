"""Chooses what a hover says. It says nothing where we know nothing."""

from __future__ import annotations

from torchwise.explain import methods, topics, variables
from torchwise.explain.markdown import Text
from torchwise.flow.ir.values import Attr, Binding, Name, Value
from torchwise.flow.resolve.names import qualified_name


def explain_value(value: Value) -> Text | None:
    """For a name or an attribute that is read or assigned."""
    if isinstance(value, Binding):
        return variables.describe(value, value.name)
    if not isinstance(value, Name | Attr):
        return None
    if name := qualified_name(value):
        return topics.for_library_name(name, value)
    return (methods.explain(value) if isinstance(value, Attr) else None) or variables.describe(value, value.text)


def explain_word(word: str) -> Text | None:
    """For a word that means the same anywhere, also in a string or a magic."""
    return [topics.WORDS[word]] if word in topics.WORDS else None
