"""The second promise, for the web page: it shows all that a release's page kept in the browser."""

import json

import pytest

from tests.clients.browser import Tab, running_chromium
from tests.release import page
from tests.release.recorded import RELEASES

# Playwright allows one instance in a thread, and test_page.py keeps its own until its last test.
pytestmark = pytest.mark.xdist_group("page")


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_page_shows_what_the_release_kept(release, tiny, other_tiny, tmp_path):
    record = json.loads((release / "stored/page.json").read_text())
    (tmp_path / "tiny").symlink_to(tiny)
    (tmp_path / "other").symlink_to(other_tiny)
    with page.serving(tmp_path, tmp_path) as server, running_chromium() as browser:
        server.settled()
        context = browser.new_context()
        for area, items in record["storage"].items():
            context.add_init_script(f"Object.assign({area}, {json.dumps(items)})")
        tab = Tab(context, server.url)
        shown, expected = page.shown(tab), record["shown"]
        assert shown.pop("values").items() >= expected.pop("values").items()
        assert shown == expected
        assert tab.errors == []
