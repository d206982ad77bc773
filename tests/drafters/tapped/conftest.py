from functools import cache

import pytest

from tests.drafters.tapped import published


@pytest.fixture(scope="session")
def targets(tmp_path_factory):
    """A target of each family. Shared, so never edit one."""
    return cache(lambda family: published.make_target(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory, targets):
    """For a case's name: its target, and its value for --draft."""

    @cache
    def make(name):
        case = published.CASES[name]
        return targets(case.target), published.make_drafter(tmp_path_factory.mktemp("draft"), case)

    return make
