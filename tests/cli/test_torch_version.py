"""Which torch the user has: the setting, else the installed one, else the project's pins."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import empty_environment, findings, torchwise
from tests.support.editor import Editor
from tests.support.samples import write_files
from torchwise.project.environment import find_environment
from torchwise.project.pins import Pins
from torchwise.spec.releases.api_change import NEWEST_TORCH

NEWEST = "{}.{}".format(*NEWEST_TORCH)
RANK = "import torch\n\nrank = torch.matrix_rank(torch.eye(2))\n"
POETRY = "[tool.poetry.dependencies]\ntorch = "
CONDA = "name: a\nchannels:\n  - pytorch\ndependencies:\n  - pytorch-cuda=11.8\n  - pytorch-lightning=1.5\n"
LOCK = '[[package]]\nname = "torchvision"\nversion = "0.16.0"\n[[package]]\nname = "torch"\nversion = "2.1.0+cpu"\n'


def _pinned(folder):
    found = Pins().for_folder(str(folder))
    return found and " ".join(dict.fromkeys("{}.{}".format(*each) for each in (found.oldest, found.newest)))


def _levels(project, python):
    return [(each["rule"], each["severity"]) for each in findings(project, "--python", python)]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """An interpreter without torch."""
    return empty_environment(tmp_path_factory.mktemp("bare"))[0]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("requirements.txt", "torchvision==0.13.1\nTorch[opt-einsum] == 1.12.1+cu118  # old", "1.12"),
        ("requirements.txt", "torch>=1.8,<2", "1.8 1.13"),
        ("requirements.txt", "torch>=2.1\ntorch!=2.1.*", f"2.2 {NEWEST}"),
        ("requirements.txt", "torch~=1.12.0 \\\n    --hash=sha256:00", "1.12"),
        ("requirements.txt", "torch==9.1.0.dev20300101", "9.1"),
        ("requirements.txt", "torch==1.9; os_name == 'nt'\ntorch==2.2; os_name != 'nt'", "1.9 2.2"),
        ("requirements.txt", "torch @ https://example.org/torch-1.11.0%2Bcpu-cp39-cp39-linux_x86_64.whl", "1.11"),
        ("requirements.txt", "torch\n# torch==1.4\ntorch-scatter==2.0.9\npytorch-lightning==1.5", None),
        ("dev-requirements.txt", "what is this?\ntorch==1.12", "1.12"),
        ("requirements/base.txt", "torch==1.12", "1.12"),
        ("pyproject.toml", '[project]\ndependencies = ["torch>=1.10,<=2.0"]', "1.10 2.0"),
        ("pyproject.toml", '[project.optional-dependencies]\na = ["torch==1.9"]\nb = ["torch==2.1"]', "1.9 2.1"),
        (
            "pyproject.toml",
            'project = {dependencies = ["torch~=1.9"], optional-dependencies.a = ["torch>2"]}',
            "1.9 1.13",
        ),
        ("pyproject.toml", '[dependency-groups]\na = [{include-group = "b"}, "torch==2.3.*"]', "2.3"),
        ("pyproject.toml", POETRY + '"^1.10"', "1.10 1.13"),
        ("pyproject.toml", POETRY + '{version = "~1.10.1", source = "cpu"}', "1.10"),
        ("pyproject.toml", POETRY + '[{version = "1.9.0+cpu"}, {version = ">=2.0 <2.2 || 2.4.*"}]', "1.9 2.4"),
        ("pyproject.toml", POETRY + '"*"', None),
        ("pyproject.toml", '[tool.poetry.group.a.dependencies]\ntorch = "2.2.1"', "2.2"),
        ("setup.cfg", "[options]\ninstall_requires =\n    numpy\n    torch==1.12.1  # old", "1.12"),
        ("Pipfile", '[packages]\ntorch = "==1.12.1"', "1.12"),
        ("Pipfile.lock", json.dumps({"_meta": {}, "default": {"torch": {"version": "==1.12.1"}}}), "1.12"),
        ("uv.lock", LOCK, "2.1"),
        ("poetry.lock", LOCK, "2.1"),
        ("pylock.toml", LOCK.replace("package", "packages"), "2.1"),
        ("environment.yml", CONDA, None),
        ("environment.yml", CONDA + "  - pytorch=1.12", "1.12"),
        ("environment.yml", CONDA + "  - pytorch::pytorch=1.12.1=py3.9_cuda11.3_cudnn8.3.2_0", "1.12"),
        ("environment.yaml", CONDA + "  - 'pytorch >=1.10, <2'", "1.10 1.13"),
        ("environment.yml", CONDA + "  - pip:\n    - torch==2.0.1", "2.0"),
        ("environment.yml", "dependencies: [python=3.9, pytorch=1.12]", "1.12"),
    ],
)
def test_a_pin_is_read(tmp_path, name, text, expected):
    assert _pinned(write_files(tmp_path, {name: text, ".git/HEAD": ""})) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "latin-1"])
def test_encodings(tmp_path, encoding):
    (tmp_path / "requirements.txt").write_bytes("torch==1.12.1\r\n# café\r\n".encode(encoding))
    assert _pinned(tmp_path) == "1.12"


def test_includes_may_be_missing_or_circular(tmp_path):
    files = {
        "requirements.txt": "-r gone.txt\n-r deps/a.txt  # shared\ntorch>=1.8",
        "deps/a.txt": "--requirement=../requirements.txt\n-c b.txt",
        "deps/b.txt": "torch<1.11",
    }
    assert _pinned(write_files(tmp_path, files)) == "1.8 1.10"


def test_the_nearest_pin_of_the_repository_counts_and_a_lock_before_others(tmp_path):
    files = {
        "requirements.txt": "torch==1.12.1",
        "requirements-gpu.txt": "torch==1.13.1",
        "open/requirements.txt": "torch",
        "locked/requirements.txt": "torch>=1.8",
        "locked/uv.lock": LOCK,
        "other/.git/HEAD": "",
    }
    write_files(tmp_path, files)
    assert [_pinned(tmp_path / name) for name in ("open", "locked/src", "other")] == ["1.12 1.13", "2.1", None]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("uv.lock", "torch = ["),
        ("uv.lock", '[[package]]\nname = "torch"'),
        ("pyproject.toml", 'project = "torch"'),
        ("pyproject.toml", POETRY + "1.5"),
        ("pyproject.toml", POETRY + '"=>1..2"'),
        ("Pipfile.lock", "[" * 5000),
        ("setup.cfg", "torch"),
        ("requirements-a.txt", "torch=1.4\n-r \0\ntorch>2,<1"),
        ("environment.yml/inner", ""),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_malformed_file_is_passed_over(tmp_path, name, text):
    assert _pinned(write_files(tmp_path, {name: text, "requirements.txt": "torch==1.12.1"})) == "1.12"


def test_the_setting_then_the_installed_torch_then_the_pins(tmp_path):
    python, site = empty_environment(tmp_path / "env")
    project = write_files(tmp_path / "project", {"src/a.py": RANK, "requirements.txt": "torch==1.8.1"})
    assert _levels(project, python) == []
    (site / "torch-2.3.1.dist-info").mkdir()
    assert _levels(project, python) == [("removed-api", "error")]
    write_files(project, {"torchwise.toml": 'torch-version = "1.12"'})
    assert _levels(project, python) == [("deprecated-api", "hint")]


def test_a_finding_holds_for_the_whole_range_and_the_cache_follows_the_pin(tmp_path, bare):
    write_files(tmp_path, {"a.py": RANK + "state = torch.load('a.pt')\n"})
    for pin, expected in (
        (">=1.8", []),
        (">=1.9,<2.6", ["deprecated-api"]),
        (">=2", ["removed-api"]),
        (">=2,<2.6", ["removed-api", "unsafe-load"]),
    ):
        write_files(tmp_path, {"requirements.txt": f"torch{pin}"})
        assert [rule for rule, _ in _levels(tmp_path, bare)] == expected


def test_with_no_evidence_a_removal_is_a_warning_and_only_ancient_fixes_are_safe(tmp_path, bare):
    text = RANK + "scaler = torch.cuda.amp.GradScaler()\ntorch.nn.init.normal(torch.empty(2))\n"
    write_files(tmp_path, {"a.py": text, ".git/HEAD": ""})
    assert _levels(tmp_path, bare)[0] == ("removed-api", "warning")
    torchwise(tmp_path, "check", "--python", bare, "--fix")
    assert (tmp_path / "a.py").read_text() == text.replace("normal", "normal_")


def test_the_server_follows_a_changed_pin(tmp_path, bare):
    pins = write_files(tmp_path, {"a.py": RANK, "requirements.txt": "torch==1.12.1"}) / "requirements.txt"
    with Editor(tmp_path, options={"interpreter": str(bare)}) as editor:
        uri = editor.open(tmp_path / "a.py")
        assert editor.codes(uri, ["deprecated-api"])
        pins.write_text("torch==2.1.0")
        editor.notify("workspace/didChangeWatchedFiles", changes=[{"uri": pins.as_uri(), "type": 2}])
        assert editor.codes(uri, ["removed-api"])
        pins.write_text("torch==1.12.1")
        editor.notify("textDocument/didSave", textDocument={"uri": uri})
        assert editor.codes(uri, ["deprecated-api"])


def test_packages_of_the_user_are_seen_where_python_sees_them_and_nothing_is_run(tmp_path, monkeypatch, bare):
    monkeypatch.setenv("PYTHONUSERBASE", str(tmp_path / "user"))
    monkeypatch.delenv("PYTHONNOUSERSITE", raising=False)
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", tmp_path / "env"], check=True
    )
    python = tmp_path / "env" / "bin" / "python"
    site = Path(subprocess.check_output([python, "-m", "site", "--user-site"], text=True).strip())
    leaves_a_mark = f"import os; os.mkdir({str(tmp_path / 'ran')!r})\n"
    write_files(site, {"torch-1.12.1.dist-info/METADATA": "", "a.pth": leaves_a_mark})
    monkeypatch.chdir(write_files(tmp_path / "project", {"json.py": leaves_a_mark}))
    assert find_environment(str(python)).torch_version == (1, 12)
    assert not os.path.exists(tmp_path / "ran")
    assert find_environment(str(bare)).torch_version is None
    monkeypatch.setenv("PYTHONNOUSERSITE", "1")
    assert find_environment(str(python)).torch_version != (1, 12)
