"""The routes of the web page. tests/clients has it in a browser."""

import os
import re

import pytest

from hotseat_server.page.ui_file import check_ui_flag, find_ui_file
from hotseat_spec.manifest import SpecError, parse_spec


def test_every_file_that_the_page_names_is_served_under_the_policy(server):
    wanted, served = {"/"}, set()
    while wanted - served:
        served.add(path := min(wanted - served))
        response = server.http.get(path)
        assert response.status_code == 200, path
        assert response.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
        assert server.http.get(path, headers={"If-None-Match": response.headers["etag"]}).status_code == 304
        wanted |= {f"/page/{name}" for name in re.findall(r'"\./(?:page/)?(\w+\.\w+)"', response.text)}
    assert {"/page/base.css", "/page/icon.svg", "/page/message.js"} <= served
    assert [server.http.get(f"/page/{name}").status_code for name in ("routes.py", "..%2Froutes.py")] == [404, 404]


def test_a_model_is_offered_once_with_its_kind(server):
    (model,) = server.http.get("/page/facts").json()["models"]
    assert model == {"name": "tiny", "isAdapter": False, "context": 32_768, "kind": "chat", "defaults": {}}


def test_a_linked_file_is_found_as_in_a_config_map(tmp_path):
    (tmp_path / "..data").mkdir()
    (tmp_path / "..data/lite.html").touch()
    (tmp_path / "lite.html").symlink_to("..data/lite.html")
    assert find_ui_file(str(tmp_path / "lite.html")) == tmp_path.resolve() / "..data/lite.html"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.mkdir(), "not a plain file"),
        (os.mkfifo, "not a plain file"),
        (lambda path: path.symlink_to("token"), "does not end in .html"),
        (lambda path: path.symlink_to(path), "usable path|symbolic links"),
    ],
)
def test_a_file_that_cannot_be_served_is_refused_with_the_cause(tmp_path, make, cause):
    (tmp_path / "token").write_text("secret")
    make(tmp_path / "lite.html")
    with pytest.raises(SpecError, match=f"lite.html, which --ui-file .*({cause})"):
        check_ui_flag({"uiFile": str(tmp_path / "lite.html")})


def test_a_manifest_cannot_name_another_kind_of_file():
    with pytest.raises(SpecError, match="uiFile"):
        parse_spec({"model": {"source": "a"}, "server": {"uiFile": "/keys/token"}})
