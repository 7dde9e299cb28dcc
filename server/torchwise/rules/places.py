"""Where to report a fault that has its ends in several files."""

from __future__ import annotations

from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Value


def first_in_file(subject: Value, *places: Ref) -> Ref:
    """The first of the places that lies in the file of a rule's subject, else the subject."""
    return next((each for each in places if each.value.function.module is subject.function.module), Ref(subject))
