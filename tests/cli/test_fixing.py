"""Nothing is lost when a file is rewritten, however it was saved."""

import os

import pytest

from tests.support.commands import findings, patched, torchwise
from tests.support.samples import DROPPED, EMPTIES, EMPTIES_FIXED, notebook, write_files
from torchwise.engine.diagnostics import Diagnostic, Location, Repair, Safety, Severity
from torchwise.engine.fixing import fix_document
from torchwise.project.disk import WriteError, replace_file
from torchwise.text.document import Document, Edit, Span

PROGRAM = "# café\nimport torch\nif True:\n    x = torch.ones(2) * 2\n    x.to('cuda')  # é\n    print(x)\n"
SAVED = {
    "plain.py": lambda text: text.encode(),
    "crlf.py": lambda text: text.replace("\n", "\r\n").encode(),
    "cr.py": lambda text: text.replace("\n", "\r").encode(),
    "bom.py": lambda text: text.encode("utf-8-sig"),
    "latin.py": lambda text: text.replace("# café", "# coding: latin-1").encode("latin-1"),
    "tabs.py": lambda text: text.replace("    ", "\t").encode(),
    "list.ipynb": lambda text: notebook(text).encode(),
    "string.ipynb": lambda text: notebook(text, as_lists=False, ensure_ascii=False).encode(),
    "compact.ipynb": lambda text: notebook(text, indent=None).encode("utf-8-sig"),
    "crlf.ipynb": lambda text: notebook(text.replace("\n", "\r\n")).replace("\n", "\r\n").encode(),
}


def test_the_same_findings_and_only_the_edit_changes_however_a_file_was_saved(tmp_path):
    write_files(tmp_path, {name: save(PROGRAM) for name, save in SAVED.items()})
    found = findings(tmp_path)
    assert len(found) == len(SAVED)
    assert len({(each["message"], each["location"]["row"]) for each in found}) == 1
    assert findings(tmp_path, "--fix") == found
    assert findings(tmp_path, "--fix", "--unsafe-fixes") == []
    for name, save in SAVED.items():
        assert (tmp_path / name).read_bytes() == save(PROGRAM.replace("x.to", "x = x.to")), name


def test_diff_writes_nothing(tmp_path):
    done = torchwise(write_files(tmp_path, {"a.py": EMPTIES}), "check", "--diff")
    assert (done.returncode, done.out.splitlines()[-1]) == (1, "-    torch.cuda.empty_cache()")
    assert (tmp_path / "a.py").read_text() == EMPTIES


def test_stdin_is_fixed_to_stdout(tmp_path):
    assert torchwise(tmp_path, "check", "-", "--fix", stdin=EMPTIES.encode()).out == EMPTIES_FIXED


def test_permissions_and_symlinks_stay(tmp_path):
    target = write_files(tmp_path, {"real.py": EMPTIES}) / "real.py"
    target.chmod(0o751)
    (tmp_path / "link.py").symlink_to(target)
    assert torchwise(tmp_path, "check", "--fix").returncode == 0
    assert (tmp_path / "link.py").is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == (EMPTIES_FIXED, 0o751)


def test_a_read_only_file_gets_a_clear_error_and_the_others_are_fixed(tmp_path):
    write_files(tmp_path, {"a.py": EMPTIES, "b.py": EMPTIES})
    (tmp_path / "a.py").chmod(0o444)
    done = torchwise(tmp_path, "check", "--fix")
    assert (done.returncode, done.err.count("a.py was not changed: the file is read-only")) == (2, 1)
    assert [(tmp_path / name).read_text() for name in ("a.py", "b.py")] == [EMPTIES, EMPTIES_FIXED]


def test_a_file_that_changed_meanwhile_is_left_alone(tmp_path):
    path = write_files(tmp_path, {"a.py": "newer"}) / "a.py"
    with pytest.raises(WriteError, match="changed"):
        replace_file(str(path), b"older", b"fixed")
    assert (path.read_text(), os.listdir(tmp_path)) == ("newer", ["a.py"])


def test_a_fix_whose_result_would_not_parse_is_dropped():
    document, start = Document("a.py", (DROPPED,)), Span(0, 0, 0)
    broken = Repair("kind", "title", Safety.SAFE, [Edit(start, "(")])
    found = [Diagnostic("rule", Severity.ERROR, "", Location(document, start), repairs=[broken])]
    assert fix_document(document, lambda _: found, allow_unsafe=True, cell=None) == (document, 0)


@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize(("name", "outcome"), [("SIGINT", (130, "torchwise: interrupted\n")), ("SIGTERM", (143, ""))])
def test_a_signal_in_the_middle_of_a_write_loses_nothing(tmp_path, name, outcome, is_linked):
    project = write_files(tmp_path / "project", {"a.py": EMPTIES})
    if is_linked:
        os.link(project / "a.py", tmp_path / "other.py")
    stop = f"import os, signal; once = [signal.{name}]; os.fsync = lambda _: once and signal.raise_signal(once.pop())"
    done = torchwise(project, "check", "--fix", command=patched(stop))
    assert (done.returncode, done.err) == outcome
    assert {path.name: path.read_text() for path in project.iterdir()} == {"a.py": EMPTIES}


def test_hard_links_stay_one_file(tmp_path):
    os.link(write_files(tmp_path, {"a.py": EMPTIES}) / "a.py", tmp_path / "b.py")
    assert torchwise(tmp_path, "check", "--fix").returncode == 0
    assert (tmp_path / "a.py").samefile(tmp_path / "b.py")
    assert (tmp_path / "b.py").read_text() == EMPTIES_FIXED


def test_a_linked_file_that_cannot_grow_keeps_its_text(tmp_path):
    os.link(write_files(tmp_path, {"a.py": DROPPED}) / "a.py", tmp_path / "other.txt")
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({len(DROPPED) + 1},) * 2)"
    done = torchwise(tmp_path, "check", "--fix", "--unsafe-fixes", "--no-cache", command=patched(limit))
    assert (done.returncode, "a.py was not changed: File too large" in done.err) == (2, True)
    assert (tmp_path / "other.txt").read_text() == DROPPED


@pytest.mark.parametrize("arguments", [["check"], ["check", "--diff"], ["check", "--output-format", "json"], ["rule"]])
def test_a_full_disk_under_stdout_gives_one_line(tmp_path, arguments):
    full = patched("import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 1)")
    done = torchwise(write_files(tmp_path, {"a.py": EMPTIES}), *arguments, command=full)
    assert (done.returncode, done.err) == (2, "torchwise: cannot write the output: No space left on device\n")
