"""The first promise: a program that was written against a release keeps working."""

import json

import pytest

from tests.release import surface
from tests.release.recorded import RELEASES

RECORDS = {release.name: json.loads((release / "surface.json").read_text()) for release in RELEASES}


@pytest.fixture(scope="module")
def offered(tiny, tmp_path_factory):
    return surface.describe(tiny, tmp_path_factory.mktemp("surface"))


def test_a_release_is_recorded():
    assert RECORDS
    assert all(names for record in RECORDS.values() for names in record.values())


@pytest.mark.parametrize(("release", "section"), [(name, section) for name in RECORDS for section in RECORDS[name]])
def test_all_that_the_release_offered_is_still_offered(offered, release, section):
    lost = surface.missing(RECORDS[release][section], offered[section])
    assert not lost, "\n".join([f"{release} offered these, and today's code does not:", *lost])


@pytest.mark.parametrize(
    ("today", "lost"),
    [
        ({"phase": {'="Ready"', '="Parked"', "optional"}, "more": {"string"}}, []),
        ({"phase": {"string", "optional"}}, []),
        ({"phase": {'="Serving"', "optional"}}, ['phase: ="Ready"']),
        ({"phase": {'="Ready"'}}, ["phase: optional"]),
        ({}, ['phase: ="Ready"', "phase: optional"]),
    ],
    ids=["additions", "opened", "value renamed", "now required", "removed"],
)
def test_only_a_loss_counts(today, lost):
    assert surface.missing({"phase": ['="Ready"', "optional"]}, today) == lost
