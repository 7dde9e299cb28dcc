"""Finds the rules by walking this package, so that a new rule needs no entry anywhere."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache

from torchwise import rules
from torchwise.rules.rule import Rule


@cache
def all_rules() -> Mapping[str, Rule]:
    found: dict[str, Rule] = {}
    for info in pkgutil.walk_packages(rules.__path__, f"{rules.__name__}."):
        members = vars(importlib.import_module(info.name)).values()
        found |= {member.name: member for member in members if isinstance(member, Rule)}
    return found
