"""Tells the kinds of source apart. It imports little, since the HTTP process names models with it."""

import difflib
import re
from pathlib import Path

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_spec.assignment import PVC_MOUNT_FOLDER, split_pvc_source

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
ADAPTER_ADVICE = "It is an adapter: give its base model as the model, and this in adapters or --lora-modules."


def is_s3(source: str) -> bool:
    return source.startswith("s3://")


def local_folder(source: str) -> Path | None:
    """The folder that a source names, which need not exist, or None for one that must be downloaded."""
    if pvc := split_pvc_source(source):
        return Path(PVC_MOUNT_FOLDER, *pvc)
    if is_s3(source):
        return None
    if "://" in source:
        kinds = "a hub id, a folder, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER"
        raise ModelError("ModelNotFound", f"The source {source} is not {kinds}.")
    try:
        if _HUB_ID.fullmatch(source) and not Path(source).exists():
            return None
        return Path(source).expanduser().absolute()
    except (OSError, RuntimeError) as error:  # such as too long a name, or ~ for a user that does not exist
        raise ModelError("ModelNotFound", f"The source {source} cannot be a folder: {one_line(error)}.") from None


def model_name(source: str) -> str:
    """What clients call the model: its hub id, or its folder's name."""
    folder = local_folder(source)
    if folder is None:
        return source.rstrip("/").rpartition("/")[2] if is_s3(source) else source
    return (folder.resolve() if folder.name == ".." else folder).name or source


def check_folder(folder: Path, has_model: bool = True) -> None:
    try:
        if not folder.exists():
            advice = f"Did you mean {like}?" if (like := similar_folder(folder)) else "Check the path."
            raise ModelError("ModelNotFound", f"The model folder {folder} does not exist. {advice}")
        if not folder.is_dir():
            held = "config.json" if has_model else "it"
            raise ModelError("ModelNotFound", f"{folder} is a file. Give the folder that holds {held}.")
        if not (folder / "config.json").exists() and has_model:
            advice = ADAPTER_ADVICE if (folder / "adapter_config.json").exists() else "Give the folder that has one."
            raise ModelError("ModelNotFound", f"The folder {folder} holds no model: it has no config.json. {advice}")
    except PermissionError:
        raise ModelError("AccessDenied", f"The server's user may not read the model folder {folder}.") from None
    except OSError as error:
        raise ModelError("ModelNotFound", f"{folder} cannot be a folder: {error.strerror}.") from None


def similar_folder(folder: Path) -> Path | None:
    """A folder beside this one that has almost the same name."""
    try:
        names = [each.name for each in folder.parent.iterdir() if each.is_dir()]
    except OSError:
        return None
    return next((folder.parent / name for name in difflib.get_close_matches(folder.name, names, 1, 0.75)), None)
