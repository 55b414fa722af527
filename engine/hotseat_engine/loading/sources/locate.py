"""Tells the kinds of source apart. It imports little, since the HTTP process names models with it."""

import difflib
import errno
import os
import re
from pathlib import Path

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.loading.placeholders import is_present
from hotseat_engine.loading.sources.disk import disk_error
from hotseat_engine.loading.sources.refusals import quote
from hotseat_spec.assignment import PVC_MOUNT_FOLDER, split_pvc_source

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_OWNER_AND_NAME = r"(?P<id>\w[\w.-]{0,95}/\w[\w.-]{0,95})"
# These are how browsers, other servers and Ollama name a hub model.
_HUB_URL = re.compile(
    rf"(hf://(models/)?|(https?://)?(www\.)?(huggingface|hf)\.co/){_OWNER_AND_NAME}"
    r"((/tree/|/blob/|/resolve/|[@:])(?P<revision>[\w.-]+))?([/?#].*)?",
    re.IGNORECASE,
)
_TAGGED_ID = re.compile(rf"{_OWNER_AND_NAME}[@:](?P<revision>[\w.-]+)")
_KINDS = "a hub id, a folder, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER"
ADAPTER_ADVICE = "It is an adapter: give its base model as the model, and this in adapters or --lora-modules."


def is_s3(source: str) -> bool:
    return source.startswith("s3://")


def local_folder(source: str) -> Path | None:
    """The folder that a source names, which need not exist, or None for one that must be downloaded."""
    check_source(source)
    if pvc := split_pvc_source(source):
        return Path(PVC_MOUNT_FOLDER, *pvc)
    if is_s3(source):
        return None
    try:
        if _HUB_ID.fullmatch(source) and not Path(source).exists():
            return None
        return Path(source).expanduser().absolute()
    except (OSError, RuntimeError) as error:  # such as too long a name, or ~ for a user that does not exist
        raise folder_error(source, error) from None


def check_source(source: str) -> None:
    """Raises ModelError, with what to write, for a source that can never be read. It asks no server."""
    if not source or "\0" in source:
        raise ModelError("ModelNotFound", f"The source {_shown(source)} is not {_KINDS}.")
    if source.startswith(("s3://", "pvc://")):
        return
    meant = _HUB_URL.fullmatch(source) or _TAGGED_ID.fullmatch(source)
    if "://" not in source and (not meant or os.path.lexists(source)):
        return
    if not meant:
        raise ModelError("ModelNotFound", f"The source {_shown(source)} is not {_KINDS}.")
    revision = f", and give {meant['revision'][:100]} as its revision if it is one" if meant["revision"] else ""
    raise ModelError("ModelNotFound", f"The source {_shown(source)} is no hub id: write {meant['id']}{revision}.")


def model_name(source: str) -> str:
    """What clients call the model: its hub id, or its folder's name. A source that cannot be read keeps its text."""
    try:
        folder = local_folder(source)
    except ModelError:
        return source
    if folder is None:
        return source.rstrip("/").rpartition("/")[2] if is_s3(source) else source
    return (folder.resolve() if folder.name == ".." else folder).name or source


def folder_error(source: object, error: Exception) -> ModelError:
    """For an error in looking a path up."""
    is_bad_name = getattr(error, "errno", None) in (errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)
    if not is_bad_name and (failure := disk_error(error, f"The folder {source}")):
        return failure
    cause = getattr(error, "strerror", None) or one_line(error)
    return ModelError("ModelNotFound", f"The source {_shown(str(source))} cannot be a folder: {cause}.")


def check_folder(folder: Path, has_model: bool = True) -> None:
    try:
        if not folder.exists():
            advice = f"Did you mean {like}?" if (like := similar_folder(folder)) else "Check the path."
            raise ModelError("ModelNotFound", f"The model folder {folder} does not exist. {advice}")
        if not folder.is_dir():
            held = "config.json" if has_model else "it"
            raise ModelError("ModelNotFound", f"{folder} is a file. Give the folder that holds {held}.")
        if has_model and not is_present(folder / "config.json", "BadConfig"):
            advice = ADAPTER_ADVICE if (folder / "adapter_config.json").exists() else "Give the folder that has one."
            if snapshot := next(folder.glob("snapshots/*"), None):
                advice = f"It is a model's folder in a Hugging Face cache, so give a snapshot, such as {snapshot}."
            raise ModelError("ModelNotFound", f"The folder {folder} holds no model: it has no config.json. {advice}")
    except PermissionError:
        raise ModelError("AccessDenied", f"The server's user may not read the model folder {folder}.") from None
    except OSError as error:
        raise folder_error(folder, error) from None


def _shown(source: str) -> str:
    """Short, on one line, and without a URL's password or query."""
    text = quote(source, ()) if "://" in source else source[:200] + "..." * (len(source) > 200)
    return text if text and text.isprintable() else repr(text)


def similar_folder(folder: Path) -> Path | None:
    """A folder beside this one that has almost the same name."""
    try:
        names = [each.name for each in folder.parent.iterdir() if each.is_dir()]
    except OSError:
        return None
    return next((folder.parent / name for name in difflib.get_close_matches(folder.name, names, 1, 0.75)), None)
