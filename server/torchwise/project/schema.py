"""The settings that there are, as a JSON schema. Editors complete from it, and no other key is accepted."""

from __future__ import annotations

from typing import Any

from torchwise.engine.catalogue import catalogue
from torchwise.engine.diagnostics import Severity

#: From the gravest down.
FAILING_LEVELS = ("error", "warning", "hint")

_RULE = {"$ref": "#/definitions/rule"}
_SELECTORS = {"type": "array", "items": {"$ref": "#/definitions/selector"}}

SETTINGS: dict[str, dict[str, Any]] = {
    "select": {"description": "Run only these rules or groups. Default: every rule that is not off.", **_SELECTORS},
    "extend-select": {"description": "Run these rules or groups too.", **_SELECTORS},
    "ignore": {"description": "Leave these rules or groups out.", **_SELECTORS},
    "per-file-ignores": {
        "description": "For each pattern of files, the rules or groups to leave out.",
        "type": "object",
        "additionalProperties": _SELECTORS,
    },
    "exclude": {
        "description": "Files and folders that are not checked, as in .gitignore, relative to this file.",
        "type": "array",
        "items": {"type": "string"},
    },
    "severity": {
        "description": "The level of each rule that is named.",
        "type": "object",
        "propertyNames": _RULE,
        "additionalProperties": {"enum": [level.value for level in Severity]},
    },
    "unsafe-fixes": {
        "description": "Let --fix and fix-on-save apply the fixes that may change results.",
        "type": "boolean",
        "default": False,
    },
    "torch-version": {
        "description": 'The release of torch that the code must run on, such as "2.6".',
        "type": "string",
        "pattern": r"^\d+\.\d+",
    },
    "fail-on": {
        "description": "The lowest level of finding that makes `torchwise check` exit with 1.",
        "enum": list(FAILING_LEVELS),
        "default": "warning",
    },
    "baseline": {
        "description": "A file of findings to hide, relative to this file. `--update-baseline` writes it.",
        "type": "string",
        "minLength": 1,
    },
}


def settings_schema() -> dict[str, Any]:
    """Of `torchwise.toml`, and of the `[tool.torchwise]` table."""
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "torchwise",
        "type": "object",
        "properties": SETTINGS,
        "additionalProperties": False,
        "definitions": {"selector": {"enum": list(selectors())}, "rule": {"enum": list(catalogue())}},
    }


def selectors() -> dict[str, str]:
    """Each name that selects rules, with what it stands for."""
    entries = catalogue().values()
    groups = {entry.group: f"All rules of the group {entry.group}." for entry in entries}
    return {"ALL": "Every rule, also those that are off.", **groups, **{each.name: each.summary for each in entries}}
