"""Every rule has a page whose examples are true, and a file of cases."""

import re
from pathlib import Path

import pytest

from tests.support.projects import path_of, workspace_of
from torchwise.project.settings import parse_version
from torchwise.rules.registry import all_rules

IMPORTS = """\
import copy, os, time
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
"""


def _fires(rule, heading):
    code = re.search(rf"## {heading}\n.*?```python\n(.*?)```", rule.page, re.DOTALL)[1]
    version = re.match(r"# With torch (.*)", code)
    workspace = workspace_of({"main.py": IMPORTS + code}, [rule.name], version and parse_version(version[1]))
    return bool(workspace.check(path_of("main.py")))


@pytest.mark.parametrize("rule", all_rules().values(), ids=all_rules())
def test_page(rule):
    headings = re.findall(r"^## (.*)", rule.page, re.MULTILINE)
    assert [each for each in headings if each != "Fix"] == ["Why it matters", "Example", "Instead", "When to ignore"]
    assert _fires(rule, "Example")
    assert not _fires(rule, "Instead")
    assert f"# expect: {rule.name}" in (Path(__file__).parent / f"{rule.name}.md").read_text(encoding="utf-8")
    assert rule.check.__module__.endswith(rule.check.__name__)
    assert set(rule.yields_to) <= set(all_rules())
