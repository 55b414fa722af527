"""The labels, annotations and ports by which the operator finds its objects again."""

import hashlib
import json
from datetime import datetime
from typing import Any

from hotseat_spec import GROUP

Object = dict[str, Any]
"""A Kubernetes object, or a part of one, as JSON."""
Key = tuple[str, str]
"""A ModelServer's namespace and name."""

SERVER_LABEL = f"{GROUP}/server"
OWNER_LABEL = f"{GROUP}/owner"
"""The ModelServer's UID, which tells its pods from those of a deleted ModelServer of the same name."""
TEMPLATE_LABEL = f"{GROUP}/template"
ASSIGNMENT_ANNOTATION = f"{GROUP}/assignment"
ASSIGNED_AT_ANNOTATION = f"{GROUP}/assigned-at"
APPLIED_ANNOTATION = f"{GROUP}/applied"

CONTAINER = "server"
HTTP_PORT = 8000
STATUS_PORT = 8001


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def timestamp(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"
