"""Runs `proofs/<rule>.md`. `docs/contributing.md` describes the format."""

from pathlib import Path

import pytest

from tests.runtime.harness import fix_with_server, prove, prove_on_cuda
from tests.support.markdown import read_sections, sections_in
from torchwise.rules.registry import all_rules

FOLDER = Path(__file__).parent / "proofs"
SECTIONS = sections_in(FOLDER)


@pytest.mark.parametrize("section", SECTIONS)
def test_proof(section, runner, proof_editor, tmp_path):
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
