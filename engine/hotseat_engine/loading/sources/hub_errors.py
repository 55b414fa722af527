"""Says why the hub did not give a model, in the hub's own words where it has some."""

import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import get_token
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RevisionNotFoundError

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.sources.disk import causes, disk_error
from hotseat_engine.loading.sources.locate import similar_folder
from hotseat_engine.loading.sources.refusals import RateLimit, quote, retry_after

_TOKEN = "HF_TOKEN (on a cluster, in the Secret that credentials.secretName names)"
# A RateLimit header lists limits such as "api";r=0;t=55, with the requests that remain and the seconds until a reset.
_USED_UP = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")


@dataclass(frozen=True)
class HubErrors:
    repo: str
    revision: str | None
    kind: str
    disk: str
    limit: RateLimit

    def explain(self, error: Exception) -> ModelError:
        if local := disk_error(error, self.disk):
            return local
        if isinstance(error, HFValidationError):
            problem = f"{self.repo} is neither a folder nor a valid hub id. Write it as OWNER/NAME."
            return ModelError("ModelNotFound", problem)
        # The library replaces some of the hub's answers with advice to check the connection.
        if refusal := next((each for each in causes(error) if isinstance(each, HfHubHTTPError)), None):
            return self._explain_refusal(refusal)
        cause = quote(error, [get_token()])
        return ModelError("HubUnreachable", f"The hub cannot be reached to fetch {self.repo}: {cause}.")

    def _explain_refusal(self, error: HfHubHTTPError) -> ModelError:
        status, headers, token = error.response.status_code, error.response.headers, get_token()
        words = headers.get("X-Error-Message") or error.server_message
        says = f' The hub says: "{quote(words, [token])}".' if words else ""
        named = f"The {self.kind} {self.repo}"
        if isinstance(error, GatedRepoError):
            advice = f"Accept its terms on the hub, and give a token of that account as {_TOKEN}."
            return ModelError("AccessDenied", f"{named} is gated.{says} {advice}")
        if isinstance(error, RevisionNotFoundError):
            return ModelError("ModelNotFound", f"{named} has no branch, tag or commit {self.revision}.")
        # With no token, the hub answers 401 both for a private model and for one that does not exist.
        if status == 404 or (status == 401 and not token):
            at = f" at the revision {self.revision}" if self.revision else ""
            advice = f"Check the name, or for a private {self.kind} set {_TOKEN}."
            # A relative path that is mistyped reads as a hub id.
            if like := similar_folder(Path(self.repo)):
                advice = f"Did you mean the folder {like}?"
            return ModelError("ModelNotFound", f"{named}{at} was not found on the hub.{says if token else ''} {advice}")
        if status == 401:
            return ModelError("AccessDenied", f"The hub does not accept the token.{says} Give a valid one as {_TOKEN}.")
        if status in (402, 403, 451):
            problem = f"The hub refuses access to {self.repo} with {status}.{says}"
            return ModelError("AccessDenied", f"{problem} Check the rights of {_TOKEN}.")
        seconds = retry_after(headers.get("Retry-After", ""))
        if status == 429:
            seconds = max([seconds, *map(float, _USED_UP.findall(headers.get("RateLimit", "")))])
            advice = "" if token else f" Limits are higher with {_TOKEN}."
            return self.limit.refusal(f"The hub's rate limit has been reached.{says}{advice}", seconds)
        return self.limit.refusal(
            f"The hub cannot be reached to fetch {self.repo}: it answers {status}.{says}", seconds
        )
