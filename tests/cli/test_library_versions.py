"""Which transformers and Lightning the user has: the installed ones, unless the project's pins rule them out."""

import pytest

from tests.support.commands import empty_environment, findings
from tests.support.samples import write_files
from torchwise.project.environment import Environment
from torchwise.project.pins import Pins

PROGRAM = """\
import lightning as L
from transformers import TrainingArguments

TrainingArguments("out", evaluation_strategy="epoch")

class Task(L.LightningModule):
    def training_epoch_end(self, outputs):
        print(outputs)
"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return empty_environment(tmp_path_factory.mktemp("bare"))[0]


@pytest.mark.parametrize(
    ("pins", "expected"),
    [
        ("", [("removed-api", "warning"), ("removed-hook", "warning")]),
        ("transformers==5.1.0\nlightning>=2.1", [("removed-api", "error"), ("removed-hook", "error")]),
        ("transformers~=4.44.0\npytorch_lightning<2", [("deprecated-api", "hint")]),
        ("transformers==4.30.2\npytorch-lightning==1.9.5", []),
    ],
)
def test_findings_follow_the_pins(pins, expected, bare, tmp_path):
    write_files(tmp_path, {"train.py": PROGRAM, "requirements.txt": pins})
    assert [(each["rule"], each["severity"]) for each in findings(tmp_path, "--python", bare)] == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("requirements.txt", "sentence-transformers==2.2", (5, 3)),
        ("requirements.txt", "transformers>=4.30", (5, 3)),
        ("requirements.txt", "transformers[torch]==4.30.2", (4, 30)),
        ("environment.yml", "dependencies:\n  - conda-forge::transformers=4.21", (4, 21)),
        ("uv.lock", '[[package]]\nname = "transformers"\nversion = "4.57.1"\n', (4, 57)),
    ],
)
def test_pins_overrule_only_a_version_that_they_exclude(name, text, expected, tmp_path):
    write_files(tmp_path, {name: text})
    assert dict(Pins().library_versions(str(tmp_path), {"transformers": (5, 3)})) == {"transformers": expected}


def test_installed_versions(tmp_path):
    for name in ("transformers-4.44.2", "pytorch_lightning-1.9.5", "lightning_utilities-0.9.0"):
        (tmp_path / f"{name}.dist-info").mkdir()
    assert Environment([str(tmp_path)]).library_versions == {"transformers": (4, 44), "lightning": (1, 9)}
