import re
import subprocess
import sys
from pathlib import Path

from tests.support.editor import source_environment
from tests.support.projects import REPOSITORY
from tests.support.samples import DROPPED, write_files

STEPS = """
vim.cmd.edit("a.py")
vim.bo.filetype = "python"
local function warnings() return vim.diagnostic.get(0, { severity = vim.diagnostic.severity.WARN }) end
assert(vim.wait(60000, function() return #warnings() == 1 end), "no diagnostic")
local found = warnings()[1]
vim.api.nvim_win_set_cursor(0, { found.lnum + 1, found.col })
vim.lsp.buf.code_action({ apply = true, filter = function(action) return action.isPreferred end })
assert(vim.wait(60000, function() return #warnings() == 0 end), "the fix did not arrive")
vim.cmd.write()
"""


def test_the_documented_lines_attach_and_a_fix_applies(need, tmp_path):
    documented = re.search(
        r"```lua\n(.*?)```", (REPOSITORY / "docs/editors.md").read_text(encoding="utf-8"), re.DOTALL
    )[1]
    text = DROPPED.replace("x.to", "'🔥'; x.to")
    write_files(tmp_path, {"a.py": text, "steps.lua": documented + STEPS})
    environment = source_environment() | dict.fromkeys(("XDG_STATE_HOME", "XDG_DATA_HOME"), str(tmp_path))
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    command = [need("nvim"), "--clean", "--headless", "-n", "-l", "steps.lua"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
    assert (tmp_path / "a.py").read_text(encoding="utf-8") == text.replace("x.to", "x = x.to")
