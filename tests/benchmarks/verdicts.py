"""Checks pinned PyPI packages, and shows what a change adds or removes: `python -m tests.benchmarks.verdicts`.

`verdicts.tsv` holds a model-labelled verdict for each error and warning. `--update` adds new ones as "unread".
"""

import argparse
import csv
import sys
from pathlib import Path

from tests.benchmarks.packages import tool, unpacked
from tests.support.commands import findings

#: CI runs these.
SMALL = (
    *("deepctr-torch==0.2.9", "deepod==0.4.1", "deeprobust==0.2.11", "denoising-diffusion-pytorch==1.10.0"),
    *("ogb==1.3.6", "pygod==1.1.0", "torch-rechub==0.0.3"),
)
PACKAGES = (
    *SMALL,
    *("avalanche-lib==0.6.0", "lightly==1.6.0", "lightning-bolts==0.7.0", "OpenNMT-py==2.3.0", "peft==0.21.2"),
    *("recbole==1.2.0", "stable-baselines3==2.9.2", "timm==0.9.16"),
)
TABLE = Path(__file__).with_name("verdicts.tsv")
COLUMNS = ("package", "path", "line", "rule", "verdict")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true")
    options = parser.parse_args()
    verdicts, found = stored(PACKAGES), reported(PACKAGES)
    for key in sorted(found - verdicts.keys()):
        print("added", *key, sep="\t")
    for key in sorted(verdicts.keys() - found):
        print("removed", *key, f"was {verdicts[key]}", sep="\t")
    labels = [verdicts.get(key, "unread") for key in sorted(found)]
    print(", ".join(f"{labels.count(label)} {label}" for label in ("worth", "harmless", "false", "unread")))
    if options.update:
        with TABLE.open("w", newline="") as file:
            rows = ((*key, label) for key, label in zip(sorted(found), labels, strict=True))
            csv.writer(file, delimiter="\t", lineterminator="\n").writerows([COLUMNS, *rows])
    sys.exit(found != verdicts.keys() and not options.update)


def stored(packages):
    with TABLE.open(newline="") as file:
        rows = list(csv.reader(file, delimiter="\t"))[1:]
    return {
        (package, path, int(line), rule): verdict for package, path, line, rule, verdict in rows if package in packages
    }


def reported(packages):
    return {
        (package, each["filename"], each["location"]["row"], each["rule"])
        for package in packages
        for each in findings(unpacked(package, package), "--isolated", "--python", tool("python"))
        if each["severity"] != "hint"
    }


if __name__ == "__main__":
    main()
