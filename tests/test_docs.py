import re

from scripts.generate_docs import generated_files
from tests.support.projects import REPOSITORY


def test_generated_docs_are_current():
    stale = [
        path.name
        for path, text in generated_files().items()
        if not path.exists() or path.read_text(encoding="utf-8") != text
    ]
    assert stale == [], "run scripts/generate_docs.py"


def test_every_link_leads_to_a_file():
    pages = [REPOSITORY / "README.md", REPOSITORY / "client-vscode/README.md", *(REPOSITORY / "docs").rglob("*.md")]
    prose = {page: re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8")) for page in pages}
    links = [(page, target) for page, text in prose.items() for target in re.findall(r"\]\(([^)#]+)", text)]
    assert links
    assert [(page.name, target) for page, target in links if not (page.parent / target).exists()] == []
