"""These files must not name a device, which the prelude of the rule's cases does."""

import pytest

from tests.support.projects import path_of, workspace_of

CALLER = "import torch\nfrom workers import act\nact(torch.nn.Linear(2, 2).to(options.device), state)\n"
ACT = "def act(policy, state):\n    return policy(torch.from_numpy(state))\n"


@pytest.mark.parametrize(("other", "rules"), [("multiprocessing", []), ("os", ["tensor-without-device"])])
def test_code_for_worker_processes_may_stay_on_the_cpu(other, rules):
    workspace = workspace_of({"main.py": CALLER, "workers.py": f"import {other}, torch\n{ACT}"})
    assert [each.rule for each in workspace.check(path_of("workers.py"))] == rules
