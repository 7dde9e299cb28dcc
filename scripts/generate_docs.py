"""Writes what is derived from the rules and the settings.

That is `docs/rules/`, the table in `docs/proofs.md`, the settings' schema, and the extension's lists of rules.
"""

from __future__ import annotations

import json
import re
from itertools import groupby
from pathlib import Path

from torchwise.engine.catalogue import catalogue
from torchwise.project.schema import selectors, settings_schema

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
CLIENT = ROOT / "client-vscode"
TABLE_MARK = "<!-- The rest is written by scripts/generate_docs.py -->\n"


def main() -> None:
    files = generated_files()
    (DOCS / "rules").mkdir(exist_ok=True)
    for stale in set((DOCS / "rules").glob("*.md")) - files.keys():
        stale.unlink()
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")


def generated_files() -> dict[Path, str]:
    proofs = (DOCS / "proofs.md").read_text(encoding="utf-8").partition(TABLE_MARK)[0]
    return {
        **{DOCS / "rules" / f"{name}.md": entry.markdown for name, entry in catalogue().items()},
        DOCS / "rules" / "README.md": _index(),
        DOCS / "proofs.md": proofs + TABLE_MARK + _gpu_runs() + _proof_table(),
        **editor_files(),
    }


def editor_files() -> dict[Path, str]:
    manifest, names = json.loads((CLIENT / "package.json").read_text(encoding="utf-8")), selectors()
    for key in ("select", "extendSelect", "ignore"):
        setting = manifest["contributes"]["configuration"]["properties"][f"torchwise.{key}"]
        setting["items"] = {"type": "string", "enum": list(names), "enumDescriptions": list(names.values())}
    contents = {CLIENT / "package.json": manifest, CLIENT / "torchwise.schema.json": settings_schema()}
    return {path: json.dumps(content, indent=2, ensure_ascii=False) + "\n" for path, content in contents.items()}


def _index() -> str:
    lines = [
        "# Rules",
        "",
        "`torchwise rule NAME` prints the same pages. They are generated from the rules' docstrings.",
    ]
    for group, entries in groupby(catalogue().values(), key=lambda entry: entry.group):
        lines += ["", f"## {group}", "", "| Rule | Level | Fix | Reports |", "|---|---|---|---|"]
        for entry in entries:
            cells = (
                f"[{entry.name}]({entry.name}.md)",
                entry.severity.value,
                "yes" if entry.fixes else "",
                entry.summary,
            )
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _gpu_runs() -> str:
    header, *runs = (ROOT / "tests/runtime/gpu-runs.tsv").read_text(encoding="utf-8").splitlines()
    rows = [header, "\t".join("---" for _ in header.split("\t")), *runs]
    table = "\n".join("| " + row.replace("\t", " | ") + " |" for row in rows)
    return f"\n## Runs on a real GPU\n\n{table if runs else 'None yet.'}\n"


def _proof_table() -> str:
    lines = ["", "## Every fix", "", "| Rule | Fix | What is observed | Traps |", "|---|---|---|---|"]
    for name, entry in catalogue().items():
        text = (ROOT / f"tests/runtime/proofs/{name}.md").read_text(encoding="utf-8") if entry.fixes else ""
        sections = [dict(re.findall(r"^(Fix|Observed|Trap): (.*)", each, re.MULTILINE)) for each in text.split("\n## ")]
        for kind in entry.fixes:
            own = [each for each in sections if each.get("Fix") == kind]
            observed = "; ".join(dict.fromkeys(each["Observed"] for each in own if "Trap" not in each))
            traps = sum("Trap" in each for each in own) or ""
            lines.append(f"| {name} | {kind} | {observed} | {traps} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    main()
