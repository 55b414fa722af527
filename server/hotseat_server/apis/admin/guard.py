"""What the admin routes have in common: who may use them, and how they report their outcome."""

from collections.abc import Mapping
from dataclasses import dataclass

from fastapi import Request

from hotseat_server.apis.common.dialect import ErrorShape
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json
from hotseat_spec.server_status import Failure

# This is Aphrodite's error shape. The adapter routes that vLLM named keep OpenAI's.
ADMIN_ERRORS = ErrorShape(
    lambda error: {"status": "error", "message": str(error)}, ("/v1/model/", "/v1/lora/", "/v1/soft_prompt/")
)


# The HTTP status for each reason of a failure. Any other reason is a 400: the model cannot be used as it was asked for.
_STATUS_OF: Mapping[str, int] = {
    "ModelNotFound": 404,
    "HubUnreachable": 503,
    "StorageUnreachable": 503,
    "Stopping": 503,
    "DiskFull": 507,
    "OutOfMemory": 507,
    "Timeout": 504,
    "FileSystemError": 500,
    "Killed": 500,
    "EngineFailed": 500,
}


@dataclass(frozen=True)
class AdminGuard:
    has_key: bool
    manifest: str | None
    """Where to edit the manifest, if the server follows one."""

    def admit(self, request: Request, section: str) -> None:
        """`section` is the part of a spec that the route changes."""
        record = RequestRecord.of(request.scope)
        if not self.has_key:
            raise ApiError(403, "The admin routes are closed, since the server has no --admin-key.")
        if not record.is_admin:
            raise ApiError(403 if record.has_key else 401, "This route needs the admin key.")
        if self.manifest is not None:
            advice = f"To change the {section}, edit spec.{section} {self.manifest}."
            raise ApiError(409, f"This server follows a manifest. {advice}")


def outcome(failure: Failure | None) -> Json:
    if failure is not None:
        raise ApiError(_STATUS_OF.get(failure.reason, 400), failure.message, code=failure.reason)
    return {"status": "success"}
