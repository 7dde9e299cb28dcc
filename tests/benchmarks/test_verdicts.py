from tests.benchmarks.verdicts import SMALL, reported, stored


def test_findings_in_the_small_corpus_are_those_that_were_read():
    verdicts = stored(SMALL)
    assert reported(SMALL) == verdicts.keys(), (
        "read the difference, then run python -m tests.benchmarks.verdicts --update"
    )
    assert len(verdicts) >= 50
    assert set(verdicts.values()) <= {"worth", "harmless", "false"}
