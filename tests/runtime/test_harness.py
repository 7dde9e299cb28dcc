"""A wrong fix, or a proof that shows nothing, must fail."""

from pathlib import Path

import pytest

from tests.runtime.harness import prove
from tests.support.markdown import Section

PROGRAM = "import torch\nx = torch.arange(3.0)\nx.to('cuda')\n"
RIGHT = PROGRAM.replace("x.to", "x = x.to")
OBSERVER = "fault = not on_gpu(x)\nsame = x"


def _section(program=PROGRAM, fields=None, **blocks):
    head = Section(Path("rule.md"), "", {}, {})
    return Section(head.file, "", {"main.py": program, "observe": OBSERVER, **blocks}, fields or {}, head)


def test_the_right_fix_passes_and_changes_the_outcome(runner):
    prove(runner, _section(), RIGHT, ["unsafe"])
    assert [runner.run(each, OBSERVER)["fault"] for each in (PROGRAM, RIGHT)] == [True, False]


@pytest.mark.parametrize(
    ("fixed", "complaint"),
    [
        (PROGRAM, "offered no such fix"),
        (PROGRAM.replace("x.to", "y = x.to"), "still there"),
        (RIGHT + "x = x * 2\n", "changes what it should not"),
        (RIGHT + "x + torch.ones(3)\n", "same device"),
    ],
)
def test_a_wrong_fix_fails(runner, fixed, complaint):
    with pytest.raises(AssertionError, match=complaint):
        prove(runner, _section(), fixed, ["safe"])


def test_a_program_that_names_no_device_runs_on_the_one_under_test(runner):
    program = "import torch\nx = torch.nn.Linear(2, 2)(torch.ones(2))\n"
    assert runner.run_for(_section(program), program)["fault"] is False
    assert runner.run_for(_section(program, {"CPU": "its kernels"}), program)["fault"] is True


def test_a_proof_that_only_names_the_device_fails(runner):
    program = "import torch\nx = torch.ones(2)\ntorch.cuda.is_available()\n"
    with pytest.raises(AssertionError, match="never uses the device"):
        prove(runner, _section(program), program + "pass\n", ["safe"])


def test_a_program_that_is_right_without_the_fix_fails(runner):
    with pytest.raises(AssertionError, match="not observed before"):
        prove(runner, _section(RIGHT), RIGHT + "x = x.to('cuda')\n", ["safe"])


def test_a_trap_that_is_offered_or_harmless_fails(runner):
    with pytest.raises(AssertionError, match="the fix is offered"):
        prove(runner, _section(fields={"Trap": "withheld"}, naive=RIGHT + "x += 1"), RIGHT, ["safe"])
    with pytest.raises(AssertionError, match="does no harm"):
        prove(runner, _section(fields={"Trap": "withheld"}, naive=RIGHT), PROGRAM, [])
