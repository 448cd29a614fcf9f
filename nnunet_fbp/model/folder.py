"""A trained model's folder."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from atlas import Atlas
from nnunet_fbp._support.cache import cached, file_digest
from nnunet_fbp._support.errors import FBPError, naming
from nnunet_fbp._support.files import Json, read_json
from nnunet_fbp.adaptation.measuring import STARTER
from nnunet_fbp.adaptation.profile import Profile
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.model.plans import PluginPlans

if TYPE_CHECKING:
    import torch

CHECKPOINT = "checkpoint_final.pth"
_ENDINGS = ".safetensors", ".pth"  # from nnU-Net 2.9, and before
# Of a checkpoint's entries, only init_args survives both --c and nnU-Net's zip export with added keys.
ATLAS_KEY, LOCALIZER_KEY = "fbp_atlas", "fbp_localizer"


def checkpoint_in(folder: Path, name: str = CHECKPOINT) -> Path | None:
    """Return a fold's checkpoint of some name, in either of nnU-Net's formats."""
    paths = folder / name, *((folder / name).with_suffix(ending) for ending in _ENDINGS)
    return next(filter(Path.is_file, paths), None)


@dataclass(frozen=True)
class Fold:
    """One checkpoint, and what it holds besides weights."""

    path: Path
    digest: str
    configuration_name: str
    mirror_axes: tuple[int, ...]
    attachments: dict[str, bytes]

    @property
    def name(self) -> str:
        """The fold as -f takes it."""
        return self.path.parent.name.removeprefix("fold_")

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read what a checkpoint holds besides weights. Once that is cached, that takes no torch."""

        def read_metadata() -> bytes:
            from nnunet_fbp.model.checkpoint import read_checkpoint

            content = read_checkpoint(path)
            arguments = content["init_args"]
            keys = {ATLAS_KEY, LOCALIZER_KEY} & arguments.keys()
            attachments = {key: base64.b64encode(arguments[key].numpy().tobytes()).decode() for key in keys}
            axes = list(map(int, content.get("inference_allowed_mirroring_axes") or ()))
            return json.dumps([arguments["configuration"], axes, attachments]).encode()

        digest = file_digest(path)
        name, axes, attachments = json.loads(cached(["metadata", digest], read_metadata))
        return cls(path, digest, name, tuple(axes), {key: base64.b64decode(text) for key, text in attachments.items()})


@dataclass(frozen=True)
class Model:
    """The plans, labels and folds of one configuration."""

    folder: Path
    plans: Json
    plugin_plans: PluginPlans | None
    dataset: Json
    folds: tuple[Fold, ...]

    @classmethod
    def open(cls, model: Path | str, folds: Sequence[int | str] | None = None, checkpoint: str = CHECKPOINT) -> Self:
        """Open a model folder or "starter", by default with every fold that is trained."""
        folder = STARTER if model == "starter" else Path(model)
        if not (folder / "plans.json").is_file():
            if any(any(folder.glob(f"{'*/' * depth}plans.pkl")) for depth in range(3)):
                raise FBPError(f"{folder} holds a model of nnU-Net v1, which v2 cannot run. Train it again with v2.")
            inner = [path.parent for path in folder.glob("*/plans.json")]
            hint = f" Did you mean {inner[0]}?" if inner else ""
            raise FBPError(f"{folder} is no model folder, which holds plans.json, dataset.json and fold_*.{hint}")
        paths = filter(None, (checkpoint_in(own, checkpoint) for own in sorted(folder.glob("fold_*"))))
        trained = {path.parent.name.removeprefix("fold_"): path for path in paths}
        chosen = list(map(str, folds)) if folds else [name for name in trained if name != "all"] or list(trained)
        if not chosen or set(chosen) - set(trained):
            raise FBPError(
                f"{folder} has {checkpoint} for {'folds ' + ', '.join(trained) if trained else 'no fold'}. "
                "Choose folds with -f, or the checkpoint of an unfinished run with -chk."
            )
        plans = read_json(folder / "plans.json")
        with naming(folder):
            section = PluginPlans.of(plans)
        opened = tuple(Fold.open(trained[name]) for name in chosen)
        return cls(folder, plans, section, read_json(folder / "dataset.json"), opened)

    @cached_property
    def configuration(self) -> Configuration:
        """The way from a scan to the network and back."""
        try:
            return Configuration.from_plans(self.plans, self.folds[0].configuration_name, self.dataset)
        except KeyError as error:
            raise FBPError(f"The plans.json or dataset.json in {self.folder} lacks {error}.") from None

    @property
    def profile(self) -> Profile | None:
        """The kernels that one of our models was trained on."""
        return self.plugin_plans.profile if self.plugin_plans else None

    @property
    def atlases(self) -> list[Atlas]:
        """The atlas of each fold that has one."""
        return [Atlas.from_bytes(f.attachments[ATLAS_KEY], f.path) for f in self.folds if ATLAS_KEY in f.attachments]

    @cached_property
    def postprocessing(self) -> Path | None:
        """The file in which nnU-Net chose postprocessing for this model."""
        return min(self.folder.glob("**/postprocessing.[jp][sk]*"), default=None)

    def network(self, fold: Fold) -> torch.nn.Module:
        """Build a fold's network."""
        from nnunet_fbp.model.checkpoint import build_network, read_checkpoint

        return build_network(read_checkpoint(fold.path), self.configuration, self.plans, self.dataset)
