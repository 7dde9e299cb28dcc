"""Seeded random programs: what is claimed of each line must happen, and an error is reported only if it raises."""

import warnings
from random import Random

import pytest

from tests.support.projects import path_of, row_of, workspace_of
from torchwise.engine.known_values import known_values
from torchwise.project.stack import on_deep_stack
from torchwise.rules.rule import Severity

HEAD = "import numpy as np\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
STEPS = """
    {x}.view({n}, -1) | {x}.reshape({x}.size(0), -1) | {x}.flatten({d}) | {x}.unsqueeze({d}) | {x}.squeeze({d})
    {x}.squeeze() | {x}.transpose({d}, {e}).contiguous() | {x}.sum({d}) | {x}.mean({d}, keepdim=True) | {x}.argmax({d})
    {x}.max({d}).values | {x}[{d}] | {x}[:, {d}] | {x}[..., 1:] | {x}[None, :{n}] | {x}[::2] | {x}[{x} > 0] | {x} + {y}
    {x}[:, [0, 0]] | {x}[torch.arange(1), ..., torch.tensor([0, 0])] | {x} * 0.5 | {x} / 2 | {x} > {y} | {x} @ {y}
    torch.cat([{x}, {y}], {d}) | torch.stack([{x}, {y}], {d}) | {x}.long() | {x}.double() | {x}.float() | {x}.half()
    {x}.chunk(2, {d})[-1] | {x}.repeat({n}, 1, {m}) | {x}.expand({n}, *{x}.shape).clone() | F.pad({x}, ({n}, 0))
    nn.Linear({n}, {m})({x}) | nn.Linear({x}.shape[-1], {m})({x}) | nn.Conv1d({n}, {m}, 2, stride=2, padding=1)({x})
    nn.Conv2d({x}.size(1), {m}, {n})({x}) | nn.MaxPool2d(2, ceil_mode=True)({x}) | nn.AdaptiveAvgPool1d({n})({x})
    nn.GRU({x}.size(-1), {m}, 2, bidirectional=True)({x})[{b}] | nn.BatchNorm1d({n})({x}) | F.softmax({x}, {d})
    nn.Sequential(*[nn.Linear({n} + i, {n} + i + 1) for i in range({m})])({x}) | F.mse_loss({x}, {y})
    {x}.topk({n}, {d})[1] | {x}.gather({d}, {y}) | {x}.unbind({d})[0] | torch.einsum("...i,...i", {x}, {y})
    torch.from_numpy({x}.detach().numpy().sum(axis={d}, keepdims=True)) | torch.tensor(np.zeros({x}.shape) + 1)
    torch.where({x} > 0, {x}, {y}) | F.interpolate({x}, scale_factor=1.5) | F.cross_entropy({x}, {y}, reduction="none")
"""
TEMPLATES = [each.strip() for line in STEPS.strip().splitlines() for each in line.split(" | ")]


def _program(random):
    """Its lines, the tensor of each, and a last line that raises, if one was drawn."""
    shapes = [[random.randint(1, 4) for _ in range(random.randint(1, 4))] for _ in range(2)]
    lines, namespace, failing = [f"t{at} = torch.zeros({shape})" for at, shape in enumerate(shapes)], {}, None
    exec(HEAD + "\n".join(lines), namespace)
    for _ in range(40):
        x, y = (f"t{random.randrange(len(lines))}" for _ in range(2))
        numbers = {"n": random.randint(1, 4), "m": random.randint(1, 3), "b": random.randint(0, 1)}
        step = random.choice(TEMPLATES).format(x=x, y=y, d=random.randint(-2, 2), e=random.randint(-2, 2), **numbers)
        try:
            result = eval(step, namespace)
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            failing = step
            continue
        if 0 < result.numel() < 2000:
            namespace[f"t{len(lines)}"] = result
            lines.append(f"t{len(lines)} = {step}")
    return lines, namespace, failing


@pytest.mark.parametrize("seed", range(6))
def test_claims_and_errors_agree_with_execution(seed):
    random, known, total, caught = Random(seed), 0, 0, 0
    for _ in range(20):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            lines, real, failing = _program(random)
        text = HEAD + "\n".join([*lines, f"print({failing})"]) + "\n"
        claims, errors = on_deep_stack(lambda text=text: _analysed(text))
        assert [each for each in errors if each <= HEAD.count("\n") + len(lines)] == [], text
        caught += bool(errors)
        for name, _, held in claims:
            shape, dtype = list(real[name].shape), str(real[name].dtype).removeprefix("torch.")
            claimed = [
                size if isinstance(size, int) else actual
                for size, actual in zip(held.shape or shape, shape, strict=False)
            ]
            assert held.shape is None or (len(held.shape), claimed) == (len(shape), shape), f"{name}: {held}\n{text}"
            assert held.dtype in (None, dtype), f"{name}: {held}\n{text}"
            known += held.shape == shape
        total += len(lines)
    assert known > 0.7 * total
    assert caught >= 8


def _analysed(text):
    workspace, path = (
        workspace_of({"main.py": text}, ["shape-mismatch", "dtype-mismatch", "loss-target-dtype"]),
        path_of("main.py"),
    )
    errors = [row_of(each) for each in workspace.check(path) if each.severity is Severity.ERROR]
    return known_values(workspace.checker(path), workspace.module(path)), errors
