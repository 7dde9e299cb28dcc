"""The schema that editors use accepts exactly the settings that torchwise does."""

import re

import jsonschema
import pytest
import tomli

from tests.support.projects import REPOSITORY
from torchwise.engine.catalogue import UnknownNameError
from torchwise.project.schema import SETTINGS, settings_schema
from torchwise.project.settings import parse_settings

VALIDATOR = jsonschema.Draft7Validator(settings_schema())
VALUES = (
    *(True, 2.6, "2.6", "", "hint", "off", [], [1], ["ALL"], ["tensors", "discarded-result"], ["tensor"], {}),
    *({"a.py": ["api"]}, {"a.py": "api"}, {"a.py": ["apis"]}, {"discarded-result": "off"}),
    *({"discarded-result": "warn"}, {"tensors": "off"}),
)


def _is_accepted(table):
    try:
        parse_settings(table, "")
    except (ValueError, UnknownNameError):
        return False
    return True


@pytest.mark.parametrize("key", [*SETTINGS, "extend_select"])
def test_the_schema_and_the_parser_agree(key):
    accepted = [value for value in VALUES if _is_accepted({key: value})]
    assert accepted == [value for value in VALUES if VALIDATOR.is_valid({key: value})]
    assert bool(accepted) == (key in SETTINGS)


def test_the_manual_shows_every_setting():
    VALIDATOR.check_schema(VALIDATOR.schema)
    shown = re.search(r"(?s)```toml\n(.*?)```", (REPOSITORY / "docs/usage.md").read_text(encoding="utf-8"))[1]
    table = tomli.loads(shown)["tool"]["torchwise"]
    assert VALIDATOR.is_valid(table) and set(table) == set(SETTINGS)
