"""Runs torchvision's table against the installed torchvision. It is no dependency of the tests, so this may skip."""

import inspect
import pkgutil

import pytest

from torchwise.spec.releases.api_change import Form
from torchwise.spec.releases.torchvision_changes import CHANGES

pytest.importorskip("torchvision")


def _legacy_weights(builder):
    """What the builder's decorator maps each old keyword to."""
    while "weights" not in (captured := inspect.getclosurevars(builder).nonlocals):
        builder = captured["fn"]
    return dict(captured["weights"].values())


def test_pretrained_stands_for_the_listed_weights():
    for change in (each for each in CHANGES if each.form is Form.ARGUMENT):
        weights = _legacy_weights(pkgutil.resolve_name(":".join(change.name.rsplit(".", 1))))[change.keyword]
        if callable(weights) and change.parameters[0]:
            weights = weights({change.keyword: True})
        assert change.parameters[0] in ("", getattr(weights, "name", None)), change.name


@pytest.mark.parametrize("name", [each.name for each in CHANGES if each.removed])
def test_removed_name_is_gone(name):
    with pytest.raises((AttributeError, ImportError)):
        pkgutil.resolve_name(name)
