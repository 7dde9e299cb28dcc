import libcst as cst
import pytest
from libcst.metadata import MetadataWrapper, PositionProvider

from tests.support.projects import REPOSITORY
from torchwise.syntax.positions import Positions

SOURCES = [REPOSITORY / "examples/train.py", *sorted((REPOSITORY / "server/torchwise/flow/interpreter").glob("*.py"))]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_positions_agree_with_libcst(path):
    tree = cst.parse_module(path.read_text(encoding="utf-8"))
    positions = Positions(tree)
    for node, expected in MetadataWrapper(tree, unsafe_skip_copy=True).resolve(PositionProvider).items():
        if node is not tree:
            ends = [(each.line - 1, each.column) for each in (expected.start, expected.end)]
            assert positions.rows_and_columns(node) == ends, node
