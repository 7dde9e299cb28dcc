"""Settings, the files that are checked, and suppression comments."""

import pytest

from tests.support.commands import empty_environment, findings, ruff_format, rules_by_file, torchwise
from tests.support.projects import REPOSITORY, path_of, workspace_of
from tests.support.samples import DROPPED, EMPTIES, notebook, write_files
from torchwise.engine.selection import Choice, select
from torchwise.project.environment import find_environment
from torchwise.project.settings import SettingsError, read_settings


def test_every_setting(tmp_path):
    config = """
[tool.torchwise]
select = ["tensors"]
extend-select = ["performance"]
ignore = ["create-then-move"]
exclude = ["old/"]
unsafe-fixes = true
torch-version = "2.4"
per-file-ignores."demo_*.py" = ["tensors"]
severity.empty-cache-in-loop = "error"
"""
    text = EMPTIES + DROPPED
    files = {
        "pyproject.toml": config,
        "inner/pyproject.toml": "[project]",
        "inner/demo_a.py": text,
        "a.py": text,
        "old/a.py": text,
    }
    found = [(each["filename"], each["rule"], each["severity"]) for each in findings(write_files(tmp_path, files))]
    error = ("empty-cache-in-loop", "error")
    assert found == [("a.py", *error), ("a.py", "discarded-result", "warning"), ("inner/demo_a.py", *error)]
    assert len(findings(tmp_path, "--isolated")) == 6
    assert (len(findings(tmp_path, "old/a.py")), findings(tmp_path, "old/a.py", "--force-exclude")) == (2, [])
    assert findings(tmp_path, "--fix") == []


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("extend_select = []", "Unknown setting `extend_select`. Did you mean `extend-select`?"),
        ('ignore = ["tensor"]', "Did you mean `tensors`?"),
        ('select = "ALL"', "`select` must be a list of strings"),
        ('severity.discarded-result = "warn"', "Did you mean `warning`?"),
        ("torch-version = 2.10", 'a string such as "2.6"'),
        ("select = [", "torchwise.toml: "),
        ('fail-on = "warnings"', "Did you mean `warning`?"),
        ("baseline = true", "must be the path of a file"),
    ],
)
def test_a_bad_setting_names_its_cause(tmp_path, config, words):
    with pytest.raises(SettingsError) as raised:
        read_settings(write_files(tmp_path, {"torchwise.toml": config}) / "torchwise.toml")
    assert words in str(raised.value)


def test_fail_on_is_each_files_own_setting_and_the_flag_wins(tmp_path):
    files = {"lax/torchwise.toml": "fail-on = 'error'", "strict/torchwise.toml": "fail-on = 'hint'"}
    write_files(tmp_path, files | {"lax/a.py": DROPPED, "strict/a.py": EMPTIES})
    runs = (["lax"], ["."], ["strict", "--fail-on", "warning"])
    assert [torchwise(tmp_path, "check", *arguments).returncode for arguments in runs] == [0, 1, 0]


def test_a_rules_name_wins_over_its_group_and_later_choices_over_earlier():
    assert select([Choice(["discarded-result"], ignore=["tensors"])]).names >= {"discarded-result"}
    assert "discarded-result" not in select([Choice(["ALL"], ignore=["tensors"])]).names
    assert "discarded-result" in select([Choice(ignore=["discarded-result"]), Choice(extend_select=["tensors"])]).names
    assert "dataloader-defaults" in select([Choice(["ALL"])]).names - select().names


def test_the_torch_version_comes_from_package_metadata(tmp_path):
    python, site = empty_environment(tmp_path)
    (site / "torch-2.3.1+cu121.dist-info").mkdir()
    assert find_environment(str(python)).torch_version == (2, 3)


def test_ignored_files_environments_and_build_folders_are_skipped(tmp_path):
    skipped = [
        "logs/a.py",
        "src/gen_a.py",
        "my-env/lib/a.py",
        "build/a.py",
        ".ipynb_checkpoints/a.py",
        "node_modules/a.py",
    ]
    kept = ["src/a.py", "src/build/__init__.py", "src/gen_kept.py"]
    ignores = {
        ".gitignore": "logs/\ngen_*.py\n",
        "src/.gitignore": "!gen_kept.py",
        "my-env/pyvenv.cfg": "",
        ".git/HEAD": "",
    }
    write_files(tmp_path, dict.fromkeys(skipped + kept, DROPPED) | ignores)
    assert [name for name, _ in rules_by_file(tmp_path)] == kept
    assert [name for name, _ in rules_by_file(tmp_path, "src")] == kept


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        ("# torchwise: ignore[discarded-result]", []),
        ("# why  # torchwise: ignore[missing-eval, discarded-result]", ["unused-suppression"]),
        ("# torchwise: ignore", []),
        ("\n# torchwise: ignore-file[discarded-result]", []),
        ("\n# torchwise: ignore[discarded-result]", ["discarded-result", "unused-suppression"]),
        ("# torchwise: ignore[discarded]", ["discarded-result", "unused-suppression"]),
        ("; '# torchwise: ignore[discarded-result]'", ["discarded-result"]),
        ("# noqa: discarded-result", ["discarded-result"]),
    ],
)
def test_suppression_comments(comment, expected):
    workspace = workspace_of({"a.py": DROPPED.replace("('cuda')", f"('cuda')  {comment}")})
    assert [each.rule for each in workspace.check(path_of("a.py"))] == expected


IGNORE = "  # torchwise: ignore[discarded-result]"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (f"({IGNORE}\n  x.to('cuda')\n)", []),
        (f"(\n  x.to('cuda')\n){IGNORE}", []),
        (f"x.to(\n{IGNORE}\n  'cuda',\n)", []),
        (f"x.to('cuda')  # torchwise: ignore[missing-eval]{IGNORE}", []),
        (f"if x.any():{IGNORE}\n  x.to('cuda')", ["unused-suppression", "discarded-result"]),
        (f"x.to('cuda')\nprint(\n  x){IGNORE}", ["discarded-result", "unused-suppression"]),
    ],
)
def test_a_comment_covers_its_whole_statement_and_no_other(code, expected):
    workspace = workspace_of({"a.py": DROPPED.replace("x.to('cuda')", code)}, ["discarded-result", "files"])
    assert [each.rule for each in workspace.check(path_of("a.py"))] == expected


def test_added_comments_outlast_a_formatter(tmp_path):
    write_files(tmp_path, {"train.py": (REPOSITORY / "examples/train.py").read_text()})
    assert "Added " in torchwise(tmp_path, "check", "--add-ignore").err
    for width in (30, 200):
        ruff_format(tmp_path, f"line-length = {width}", "format.skip-magic-trailing-comma = true")
        assert (" )  # torchwise: ignore" in (tmp_path / "train.py").read_text()) == (width == 30)
        assert findings(tmp_path) == []


def test_add_ignore_lets_a_codebase_start_clean(tmp_path):
    continued = DROPPED.replace("x.to('cuda')", "x \\\n  .to('cuda')  # kept")
    write_files(tmp_path, {"a.py": EMPTIES + continued, "b.ipynb": notebook(DROPPED)})
    done = torchwise(tmp_path, "check", "--add-ignore")
    assert (done.returncode, done.out) == (0, "")
    assert "  .to('cuda')  # kept  # torchwise: ignore[discarded-result]\n" in (tmp_path / "a.py").read_text()
