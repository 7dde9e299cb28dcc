"""Where a tree's nodes stand. It agrees with libcst's `PositionProvider`, which takes five times as long."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import libcst as cst
from libcst._nodes.internal import CodegenState

from torchwise.text.lines import LineIndex


class Positions:
    def __init__(self, tree: cst.Module, part: cst.CSTNode | None = None) -> None:
        """With a `part`, places are counted from the start of that."""
        recorder = _Recorder(tree)
        (part or tree)._codegen(recorder)
        self._token_ranges = recorder.ranges
        self._offsets = [0, *accumulate(map(len, recorder.tokens))]
        self.text = "".join(recorder.tokens)
        self._lines = LineIndex(self.text)

    def __contains__(self, node: cst.CSTNode) -> bool:
        return node in self._token_ranges

    def rows_and_columns(self, node: cst.CSTNode) -> list[tuple[int, int]]:
        """Of its start and its end, counted from 0."""
        offsets = (self._offsets[index] for index in self._token_ranges[node])
        return [(row := self._lines.row(offset), offset - self._lines.starts[row]) for offset in offsets]


class _Recorder(CodegenState):
    """Notes the first and last token of each node while libcst writes the tree out."""

    def __init__(self, tree: cst.Module) -> None:
        super().__init__(tree.default_indent, tree.default_newline)
        self.ranges: dict[cst.CSTNode, tuple[int, int]] = {}
        self._starts: list[int] = []
        self._narrowed: list[tuple[cst.CSTNode, int, cst.CSTNode | None, cst.CSTNode | None]] = []

    def before_codegen(self, node: cst.CSTNode) -> None:
        self._starts.append(len(self.tokens))

    def after_codegen(self, node: cst.CSTNode) -> None:
        self.ranges.setdefault(node, (self._starts.pop(), len(self.tokens)))

    def record_syntactic_position(
        self, node: cst.CSTNode, *, start_node: cst.CSTNode | None = None, end_node: cst.CSTNode | None = None
    ) -> Any:
        """libcst enters the result around a node's own tokens, without its parentheses and spaces."""
        self._narrowed.append((node, len(self.tokens), start_node, end_node))
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        node, start, first, last = self._narrowed.pop()
        self.ranges[node] = (
            self.ranges[first][0] if first else start,
            self.ranges[last][1] if last else len(self.tokens),
        )
