"""The longer, coverage-guided run: `pip install atheris`, then `python -m tests.text.fuzz -max_total_time=600`."""

import sys

import atheris

with atheris.instrument_imports(include=["torchwise.text", "torchwise.syntax"]):
    from tests.text import properties

from tests.support.samples import notebook
from tests.text.test_properties import FRAGMENTS


def one_input(data):
    """Most bytes choose a fragment of Python, since coverage cannot see into regular expressions."""
    text = "".join(FRAGMENTS[byte % len(FRAGMENTS)] if byte > 63 else chr(byte + 32) for byte in data[:80])
    properties.check_scanner(text)
    properties.check_masker(text)
    properties.check_positions(text[:30])
    half = len(text) // 2
    properties.check_notebook_writer(notebook(text[:half], "x", as_lists=half % 2, ensure_ascii=half % 3), text[half:])


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
