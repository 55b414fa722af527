from hotseat_spec.server_status import ServerStatus


def test_a_later_releases_phase_and_fields_can_be_read():
    error = {"reason": "NewReason", "message": "It is new.", "model": "chat"}
    status = ServerStatus.model_validate({"phase": "Parked", "ready": True, "groups": [{"name": "a"}], "error": error})
    assert (status.phase, status.ready, status.error.reason) == ("Parked", True, "NewReason")


def test_a_later_releases_strategy_can_be_read():
    assert ServerStatus.model_validate({"phase": "Serving", "ready": True, "strategy": "Swap"}).strategy == "Swap"
