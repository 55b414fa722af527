"""Says why S3 did not give a model, in its own words where it has some."""

import os
from collections.abc import Mapping

from botocore import exceptions

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.sources.disk import disk_error
from hotseat_engine.loading.sources.refusals import RateLimit, quote, retry_after

_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (on a cluster, in the Secret that credentials.secretName names)"
_ADVICE: Mapping[str, str] = {
    **dict.fromkeys(
        ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidToken", "InvalidTokenId"),
        "Renew the temporary credentials, or unset AWS_SESSION_TOKEN.",
    ),
    **dict.fromkeys(
        ("AuthorizationHeaderMalformed", "PermanentRedirect", "IllegalLocationConstraintException", "InvalidRegion"),
        "Set AWS_DEFAULT_REGION to the bucket's region.",
    ),
    "RequestTimeTooSkewed": "Set this machine's clock right.",
}
# These have a status of 4xx, but say nothing against the request. The last follows an overwrite by a shorter file.
_TRANSIENT_CODES = ("RequestTimeout", "Throttling", "IDPCommunicationError", "InvalidRange")
_SETTINGS_ERRORS = (
    exceptions.ProfileNotFound,
    exceptions.ConfigParseError,
    exceptions.InvalidConfigError,
    exceptions.InvalidRegionError,
    exceptions.SSOError,
    exceptions.TokenRetrievalError,
)


def explain(source: str, disk: str, limit: RateLimit, error: Exception) -> ModelError:
    secrets = [os.environ.get(name) for name in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")]
    if local := disk_error(error, disk):
        return local
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return ModelError("AccessDenied", f"There are no credentials for {source}. Set {_KEYS}.")
    if isinstance(error, exceptions.ParamValidationError):
        return ModelError("ModelNotFound", f"{source} has no valid bucket name. Write s3://BUCKET/FOLDER.")
    cause = quote(error, secrets)
    if isinstance(error, _SETTINGS_ERRORS):
        return ModelError("AccessDenied", f"The AWS settings for {source} cannot be used: {cause}.")
    if isinstance(error, exceptions.CredentialRetrievalError):
        return ModelError("StorageUnreachable", f"The credentials for {source} cannot be fetched: {cause}.")
    if not isinstance(error, exceptions.ClientError):
        return ModelError("StorageUnreachable", f"S3 cannot be reached to fetch {source}: {cause}.")
    facts, answer = error.response.get("Error", {}), error.response["ResponseMetadata"]
    status, code = answer["HTTPStatusCode"], facts.get("Code", "")
    words = quote(f"{code}: {facts.get('Message')}", secrets)
    if status == 404:
        return ModelError("ModelNotFound", f'{source} does not exist. S3 says: "{words}".')
    if status < 500 and status not in (408, 429) and code not in _TRANSIENT_CODES:
        advice = _ADVICE.get(code, f"Check {_KEYS}.")
        return ModelError("AccessDenied", f'S3 refuses access to {source}. It says: "{words}". {advice}')
    seconds = retry_after(answer["HTTPHeaders"].get("retry-after", ""))
    return limit.refusal(f'S3 cannot give {source} now. It answers {status}, and says: "{words}".', seconds)
