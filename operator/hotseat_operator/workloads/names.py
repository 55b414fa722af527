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
ROUTER_LABEL = f"{GROUP}/router"
"""Router pods have this in place of SERVER_LABEL, so that nothing which selects the server pods selects them."""
TEMPLATE_LABEL = f"{GROUP}/template"
ASSIGNMENT_ANNOTATION = f"{GROUP}/assignment"
ROUTES_ANNOTATION = f"{GROUP}/routes"
ASSIGNED_AT_ANNOTATION = f"{GROUP}/assigned-at"
APPLIED_ANNOTATION = f"{GROUP}/applied"

CONTAINER = "server"
KEYS_VOLUME = "hotseat-keys"
HTTP_PORT = 8000
STATUS_PORT = 8001

_MAX_SERVICE_NAME = 63


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def suffixed(name: str, suffix: str) -> str:
    """NAME-SUFFIX. If that is too long for a Service, a hash of the name takes the place of its end."""
    if len(whole := f"{name}-{suffix}") <= _MAX_SERVICE_NAME:
        return whole
    end = f"-{digest(name)}-{suffix}"
    return name[: _MAX_SERVICE_NAME - len(end)] + end


def timestamp(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"
