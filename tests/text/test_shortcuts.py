"""What is done to save time after an edit gives the same result as the long way."""

import argparse
import inspect
import random

from torchwise.flow.ir.source_files import Module
from torchwise.syntax.outline import outline
from torchwise.text.document import Document

SOURCE = inspect.getsource(argparse)
INSERTIONS = ['"""', "(", ")", "\\\n", "\n", "    ", "def f(", "\nclass A:\n", "@d\n", "\nelse:\n", "#", "f'{", "\f"]


def _module():
    return Module(Document("a.py", (SOURCE,)))


def test_reused_functions_leave_the_outline_as_it_would_be():
    valid, chance = [unit for unit in _module().units if unit.statements], random.Random(0)
    for _ in range(150):
        near = chance.choice(valid)
        at = near.offset + chance.choice([0, len(near.text), chance.randrange(len(near.text))])
        edited = Document("a.py", (SOURCE[:at] + chance.choice(INSERTIONS) + SOURCE[at + chance.randrange(3) :],))
        assert outline(edited, valid) == outline(edited)


def test_reused_methods_below_a_line_that_is_indented_too_far():
    text = "class A:\n    size = 1\n    def f(self):\n        a = 1\n        b = 2\n        return a + b\n"
    valid = [unit for unit in Module(Document("a.py", (text,))).units if unit.statements]
    edited = Document("a.py", (text.replace("size", "    size"),))
    assert outline(edited, valid) == outline(edited)


def test_a_place_that_is_found_by_search_is_the_true_one():
    searched = 0
    for function in _module().roots[1:]:
        for statement in () if function.body_of else function.body.statements:
            unit = statement.unit
            quick = [value.place[1:] for value in statement.values]
            searched += "_positions" not in vars(unit)
            assert quick == [_written_out(unit).place(value.node)[1:] for value in statement.values]
            vars(unit).pop("_positions", None)
    assert searched > 50


def _written_out(unit):
    assert unit._positions
    return unit
