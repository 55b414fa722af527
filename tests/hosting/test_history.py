"""What a slot remembers in a real state folder."""

from types import SimpleNamespace

import pytest

from hotseat_engine.api.errors import ModelError
from hotseat_server.hosting.history import LoadAttempt, SlotHistory, StateFolder
from tests.support.fake_engine import assignment_for


def test_the_vector_space_is_remembered_after_a_restart(tmp_path):
    folder, assignment = StateFolder(tmp_path / "state"), assignment_for("a/b")
    SlotHistory(folder).remember_vector_space("first")
    SlotHistory(folder).check_vector_space(SimpleNamespace(vector_space="first"), "a/b", assignment)
    with pytest.raises(ModelError, match="a/c gives other vectors"):
        SlotHistory(folder).check_vector_space(SimpleNamespace(vector_space="second"), "a/c", assignment)


def test_a_crash_marker_is_found_after_a_restart_unless_it_was_cleared(tmp_path):
    folder, attempt = StateFolder(tmp_path / "state"), LoadAttempt(revision="r", fallback=assignment_for("a/b").wanted)
    SlotHistory(folder).write_crash_marker(attempt)
    history = SlotHistory(folder)
    assert history.interrupted_load == attempt
    history.clear_crash_marker()
    assert SlotHistory(folder).interrupted_load is None


@pytest.mark.parametrize("content", [b"", b'{"revis', b"\xff\xfe"])
def test_a_damaged_crash_marker_counts_as_none(tmp_path, content):
    (tmp_path / "loading.json").write_bytes(content)
    assert SlotHistory(StateFolder(tmp_path)).interrupted_load is None


def test_a_folder_that_cannot_be_written_is_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    SlotHistory(StateFolder(tmp_path / "file/state")).write_crash_marker(LoadAttempt(revision="r"))
    assert "it will not know after a restart" in caplog.text
