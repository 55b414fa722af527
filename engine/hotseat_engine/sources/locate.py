"""Tells the kinds of source apart. It imports little, since the HTTP process names models with it."""

import re
from pathlib import Path

from hotseat_engine.errors import ModelError
from hotseat_spec.assignment import CLAIMS_FOLDER, split_claim

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def is_s3(source: str) -> bool:
    return source.startswith("s3://")


def local_folder(source: str) -> Path | None:
    """The folder that a source names, which need not exist, or None for one that must be downloaded."""
    if claim := split_claim(source):
        return Path(CLAIMS_FOLDER, *claim)
    if is_s3(source):
        return None
    if "://" in source:
        kinds = "a hub id, a folder, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER"
        raise ModelError("ModelNotFound", f"The source {source} is not {kinds}.")
    if _HUB_ID.fullmatch(source) and not Path(source).exists():
        return None
    return Path(source).expanduser().absolute()


def model_name(source: str) -> str:
    """What clients call the model: its hub id, or its folder's name."""
    folder = local_folder(source)
    if folder is None:
        return source.rstrip("/").rpartition("/")[2] if is_s3(source) else source
    return (folder.resolve() if folder.name == ".." else folder).name or source


def check_folder(folder: Path, has_model: bool = True) -> None:
    try:
        if not folder.exists():
            raise ModelError("ModelNotFound", f"The model folder {folder} does not exist.")
        if not folder.is_dir():
            held = "config.json" if has_model else "it"
            raise ModelError("ModelNotFound", f"{folder} is a file. Give the folder that holds {held}.")
        if not (folder / "config.json").exists() and has_model:
            raise ModelError("ModelNotFound", f"The folder {folder} holds no model: it has no config.json.")
    except PermissionError:
        raise ModelError("AccessDenied", f"The server's user may not read the model folder {folder}.") from None
