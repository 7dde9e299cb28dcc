"""Prints the findings that the working tree adds, removes or moves to another level, against a commit.

    python -m tests.benchmarks.changes [--base REV] [--select RULE,...] [--hints] [PROJECT ...]

Without projects it takes the pinned packages. The commit's findings are kept under `.tools/`, so a project that has
changed needs `--refresh`.
"""

import argparse
import hashlib
import io
import json
import os
import subprocess
import zipfile
from collections import Counter
from pathlib import Path

from tests.benchmarks.packages import TOOLS, tool, unpacked
from tests.benchmarks.verdicts import PACKAGES
from tests.support.commands import findings
from tests.support.projects import REPOSITORY
from torchwise.engine.selection import expand
from torchwise.rules.registry import all_rules


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("projects", nargs="*", type=Path)
    parser.add_argument("--base", default="HEAD")
    parser.add_argument("--select", default="ALL", help="compare only these rules or groups")
    parser.add_argument("--hints", action="store_true", help="also list what is a hint on both sides")
    parser.add_argument("--refresh", action="store_true")
    parser.add_argument("--jobs", default=str(os.cpu_count()))
    options = parser.parse_args()
    rules = {name for selector in options.select.split(",") for name in expand(selector)}
    source, totals = source_at(options.base), Counter()
    for project in options.projects or [unpacked(each, each) for each in PACKAGES]:
        before = kept_findings(source, project.resolve(), options)
        after = checked(project, "--jobs", options.jobs, *unwanted(rules))
        for change, each in differences(before, after, rules, with_hints=options.hints):
            totals[each["rule"], change] += 1
            cell = f"cell {each['cell']}:" if each.get("cell") else ""
            place = f"{project / each['filename']}:{cell}{each['location']['row']}"
            print(change, each["rule"], each["severity"], place, each["message"], sep="\t", flush=True)
    for (rule, change), count in sorted(totals.items()):
        print(f"{count:5} {change} {rule}")


def differences(before, after, rules, *, with_hints):
    old, new = ({_key(each): each for each in side if each["rule"] in rules} for side in (before, after))
    for key in sorted(old.keys() | new.keys()):
        levels = [side[key]["severity"] if key in side else None for side in (old, new)]
        if levels[0] != levels[1] and (with_hints or {"error", "warning"} & set(levels)):
            change = "added" if key not in old else "removed" if key not in new else f"was-{levels[0]}"
            yield change, new.get(key) or old[key]


def unwanted(rules):
    """A rule's findings depend on those of the rules that it yields to, so these run too."""
    causes = {cause for name, rule in all_rules().items() if name in rules for cause in rule.yields_to}
    others = sorted(all_rules().keys() - rules - causes)
    return ["--ignore", ",".join(others)] if others else []


def source_at(revision):
    commit = _git("rev-parse", f"{revision}^{{commit}}").decode().strip()
    folder = TOOLS / "revisions" / commit
    if not folder.exists():
        zipfile.ZipFile(io.BytesIO(_git("archive", "--format=zip", commit, "server"))).extractall(folder)
    return folder


def kept_findings(source, project, options):
    kept = source / f"{project.name}-{hashlib.sha256(bytes(project)).hexdigest()[:8]}.json"
    if options.refresh or not kept.exists():
        found = checked(project, "--jobs", options.jobs, env={"PYTHONPATH": str(source / "server")})
        kept.write_text(json.dumps(found))
    return json.loads(kept.read_text())


def checked(project, *arguments, env=None):
    return findings(project, "--isolated", "--no-cache", "--python", tool("python"), *arguments, env=env)


def _key(finding):
    location = finding["location"]
    return finding["filename"], finding.get("cell") or 0, location["row"], location["column"], finding["rule"]


def _git(*arguments):
    return subprocess.run(["git", *arguments], cwd=REPOSITORY, check=True, capture_output=True).stdout


if __name__ == "__main__":
    main()
