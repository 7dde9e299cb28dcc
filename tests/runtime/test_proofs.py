"""Runs `proofs/<rule>.md`. `docs/contributing.md` describes the format."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.runtime.harness import fix_with_server, prove, prove_on_cuda
from tests.support.markdown import read_sections, sections_in
from torchwise.rules.registry import all_rules

FOLDER = Path(__file__).parent / "proofs"
SECTIONS = sections_in(FOLDER)


def _marked(each):
    """A proof that needs a library is picked by `-m libraries`, and skipped where that is absent."""
    needed = each.values[0].fields.get("Libraries", "").replace(",", " ").split()
    absent = [name for name in needed if find_spec(name) is None]
    marks = [pytest.mark.libraries, pytest.mark.skipif(bool(absent), reason=f"needs {', '.join(absent)}")]
    return pytest.param(*each.values, id=each.id, marks=marks) if needed else each


@pytest.mark.parametrize("section", [_marked(each) for each in SECTIONS])
def test_proof(section, runner, proof_editor, tmp_path):
    if runner.gpu and "Ranks" in section.fields and "CPU" not in section.fields:
        pytest.skip("needs a GPU for each rank, as the stand-in has")
    prove(runner, section, *fix_with_server(proof_editor, tmp_path, section))


@pytest.mark.parametrize("section", [each for each in SECTIONS if "cuda" in each.values[0].blocks])
def test_with_cudas_own_instruments(section, runner, proof_editor, tmp_path):
    if not runner.gpu:
        pytest.skip(f"needs CUDA: {section.fields['Needs CUDA']}")
    prove_on_cuda(runner, section, fix_with_server(proof_editor, tmp_path, section)[0])


@pytest.mark.parametrize("name", [name for name, rule in all_rules().items() if rule.fixes])
def test_every_kind_of_fix_has_a_proof(name):
    proofs = [each for each in read_sections(FOLDER / f"{name}.md") if "Trap" not in each.fields]
    assert {each.fields["Fix"] for each in proofs} == set(all_rules()[name].fixes)
    assert all(each.fields["Observed"] for each in proofs)
