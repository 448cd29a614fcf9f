"""Telling without importing nnU-Net whether its trainers have changed, as any of them may define a network."""

import os
from importlib.util import find_spec
from pathlib import Path

from nnunet_fbp._support.files import files_digest


def installed_trainers() -> str:
    """Return a digest of the files in which nnU-Net looks for a trainer."""
    spec = find_spec("nnunetv2")
    own = [Path(folder, "training/nnUNetTrainer") for folder in (spec and spec.submodule_search_locations) or []]
    external = map(Path, filter(None, os.environ.get("nnUNet_extTrainer", "").split(os.pathsep)))  # noqa: SIM112
    return files_digest(path for folder in (*own, *external) for path in sorted(folder.rglob("*.py")))
