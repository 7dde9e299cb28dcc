"""Output for CI. The user's text must stay text in it."""

import json

import jsonschema
import pytest

from tests.support.commands import torchwise
from tests.support.projects import REPOSITORY
from tests.support.samples import DROPPED, notebook, write_files
from torchwise.cli.sarif import sarif
from torchwise.engine.catalogue import catalogue

DISCARDED = "discarded-result"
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


def test_github_annotations_hold_no_control_characters(tmp_path):
    write_files(tmp_path, {"a\x1b[2J.py": DROPPED.replace("'cuda'", "device='\x1b[2J\x07\x08\x9b\u202e'")})
    (line,) = torchwise(tmp_path, "check", "--output-format", "github", "--select", "discarded-result").out.splitlines()
    assert "file=a\ufffd[2J.py," in line and "device='\ufffd[2J" in line
    assert line.isprintable()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    cell = DROPPED.replace("x.to('cuda')", '"é🔥\\t"; x.to(\n    "cuda")')
    files = {
        "a b.py": TRICKY,
        "b.ipynb": notebook("", cell),
        "b2.ipynb": "\ufeff" + notebook(cell, as_lists=False, indent=None, ensure_ascii=False),
        "c.py": (REPOSITORY / "examples/train.py").read_text(),
        "d.py": b"\0",
    }
    return write_files(tmp_path_factory.mktemp("sarif"), files)


@pytest.fixture(scope="module")
def log(project):
    rules = "discarded-result,graph-retention"
    return json.loads(torchwise(project, "check", "--output-format", "sarif", "--select", rules).out)


def _place(result):
    physical = result["locations"][0]["physicalLocation"]
    return physical["artifactLocation"]["uri"], physical["region"]


def test_sarif_validates_against_its_schema(log, request):
    if not SCHEMA.exists() and not request.config.getoption("--require-editors"):
        pytest.skip("the schema comes with `npm ci`")
    jsonschema.validate(log, json.loads(SCHEMA.read_text(encoding="utf-8-sig")))
    first, *others = log["runs"][0]["results"]
    assert _place(first)[0] == "a%20b.py"
    assert r"\[a\](b){{0}}" in first["message"]["text"]
    assert any(each["relatedLocations"] for each in others)


def test_sarif_has_all_that_github_requires(log):
    (run,) = log["runs"]
    assert "sarif-2.1.0" in log["$schema"]
    rules = {each["id"]: each for each in run["tool"]["driver"]["rules"]}
    for result in run["results"]:
        assert list(rules)[result["ruleIndex"]] == result["ruleId"]
        assert result["partialFingerprints"]["primaryLocationLineHash"]
        for place in (*result["locations"], *result["relatedLocations"]):
            assert set(place["physicalLocation"]["region"]) == {"startLine", "startColumn", "endLine", "endColumn"}


def _results_at(rows, content):
    places = [{"row": row, "column": 1} for row in rows]
    common = {"severity": "hint", "message": "m", "filename": "a.py", "cell": None, "related": [], "fixes": []}
    records = [
        {**common, "rule": name, "location": place, "end_location": place} for name in catalogue() for place in places
    ]
    return sarif(records, lambda _: content)["runs"][0]


def test_every_rule_has_the_texts_that_github_requires():
    rules = _results_at([1], b"")["tool"]["driver"]["rules"]
    assert len(rules) == len(catalogue())
    (opt_in,) = [each for each in rules if each["id"] == "dataloader-defaults"]
    assert opt_in["defaultConfiguration"] == {"level": "warning", "enabled": False}
    for rule in rules:
        assert 0 < len(rule["shortDescription"]["text"]) <= len(rule["fullDescription"]["text"]) <= 1000
        assert rule["help"]["text"] and rule["defaultConfiguration"]["level"] in ("error", "warning", "note")


def test_line_hashes_are_those_of_githubs_upload_action():
    """The expected values are from the tests of github/codeql-action."""
    results = _results_at([1, 4], b" a\r\nb\n  \t\tc\n d")["results"][:2]
    hashes = [each["partialFingerprints"]["primaryLocationLineHash"] for each in results]
    assert hashes == ["271789c17abda88f:1", "a23a3dc5e078b07b:1"]


@pytest.mark.parametrize(("name", "cell"), [("b.ipynb", 2), ("b2.ipynb", 1)])
def test_sarif_places_a_notebooks_finding_on_its_code_in_the_file(project, log, name, cell):
    (result,) = [each for each in log["runs"][0]["results"] if (_place(each)[0], each["ruleId"]) == (name, DISCARDED)]
    region, lines = _place(result)[1], (project / name).read_text(encoding="utf-8-sig").split("\n")
    assert lines[region["startLine"] - 1][region["startColumn"] - 1 :].startswith("x.to(\\n")
    assert lines[region["endLine"] - 1][: region["endColumn"] - 1].endswith('\\"cuda\\")')
    assert result["message"]["text"].startswith(f"Cell {cell}, line 3: ")
