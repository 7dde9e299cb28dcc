"""Output for CI. The user's text must stay text in it."""

import json

import jsonschema
import pytest

from tests.support.commands import torchwise
from tests.support.projects import REPOSITORY
from tests.support.samples import DROPPED, notebook, write_files

SCHEMA = REPOSITORY / "node_modules/@microsoft/jest-sarif/lib/schemas/sarif-2.1.0-rtm.5.json"
TRICKY = DROPPED.replace("'cuda'", "device='%0A[a](b){0}'")


def test_github_annotations(tmp_path):
    write_files(tmp_path, {"a,b:\n::c.py": TRICKY, "d.ipynb": notebook(DROPPED)})
    script, book = torchwise(tmp_path, "check", "--output-format", "github", "--select", "tensors").out.splitlines()
    assert script.startswith(
        "::warning title=torchwise (discarded-result),file=a%2Cb%3A%0A%3A%3Ac.py,line=3,endLine=3,col=1,"
    )
    assert "'%250A[a](b){0}'" in script
    assert "file=d.ipynb::Cell 1, line 3: " in book


def test_sarif_validates_against_its_schema(tmp_path, request):
    if not SCHEMA.exists() and not request.config.getoption("--require-editors"):
        pytest.skip("the schema comes with `npm ci`")
    example = (REPOSITORY / "examples/train.py").read_text()
    write_files(tmp_path, {"a b.py": TRICKY, "b.ipynb": notebook(DROPPED), "c.py": example, "d.py": b"\0"})
    log = json.loads(torchwise(tmp_path, "check", "--output-format", "sarif", "--ignore", "devices").out)
    jsonschema.validate(log, json.loads(SCHEMA.read_text(encoding="utf-8-sig")))
    first, *others = log["runs"][0]["results"]
    assert first["locations"][0]["physicalLocation"]["artifactLocation"] == {"uri": "a%20b.py"}
    assert r"\[a\](b){{0}}" in first["message"]["text"]
    assert any(each["relatedLocations"] for each in others)
