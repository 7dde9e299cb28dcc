import pytest

from torchwise.spec.topics import Topic, suggests


@pytest.mark.parametrize("name", ["dev_set", "conversion", "log_upgrade", "embed_payload"])
def test_a_part_of_a_word_suggests_nothing(name):
    assert [topic for topic in Topic if suggests(name, topic)] == []


@pytest.mark.parametrize(("name", "topic"), [("useGpu", Topic.DEVICE), ("load_weights", Topic.LOADING)])
def test_a_whole_word_does(name, topic):
    assert suggests(name, topic)
