"""A model as prediction takes it: one or more networks, whose classes are mapped to one set of labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt

from nnunet_fbp._support.errors import FBPError, naming
from nnunet_fbp._support.files import Json, Schema, read_json, validate
from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.model.configuration import Configuration, Interpolation
from nnunet_fbp.model.folder import CHECKPOINT, Model
from nnunet_fbp.model.labels import Labels, same_name

PARTS_FILE = "parts.json"
KNOWN = Path(__file__).with_name("known")
_LINEAR = Interpolation(1, 1, False)


class _Entry(Schema):
    model: str = Field(min_length=1)  # a folder, which may hold wildcards
    folds: tuple[int | str, ...] | None = None
    values: tuple[NonNegativeInt, ...] | None = None  # of its classes in their order, where names do not tell them


class Description(Schema):
    """The content of a parts file. docs/formats.md describes it."""

    format: Literal["nnunet-fbp-parts"]
    version: Literal[1]
    labels: dict[str, Annotated[int, Field(ge=1, le=2**16 - 1)]] = Field(min_length=1)
    parts: tuple[_Entry, ...] = Field(min_length=1, max_length=100)
    coarse: tuple[_Entry, ...] = ()
    tool: Literal["nnunet", "totalsegmentator"] = "nnunet"
    step_size: float | None = Field(None, gt=0, le=1)
    fetch: str | None = None
    fetch_coarse: str | None = None

    @classmethod
    def find(cls, model: Path | str) -> tuple[Self, Path] | None:
        """Return what describes a known name, a parts file or its folder, and where its models are. Else None."""
        known = [path for path in KNOWN.glob("*.json") if path.stem == model]
        path = next(
            (p for p in (*known, Path(model), Path(model, PARTS_FILE)) if p.is_file() and p.suffix.lower() == ".json"),
            None,
        )
        if path is None:
            return None
        description = validate(cls, read_json(path), path)
        if len(set(description.labels.values())) < len(description.labels):
            raise FBPError(f"{path} gives one value to two labels.")
        return description, totalsegmentator_weights() if description.tool == "totalsegmentator" else path.parent

    @property
    def dataset(self) -> Json:
        """The labels, as a dataset.json gives them."""
        return {"channel_names": {"0": "CT"}, "labels": {"background": 0} | self.labels, "file_ending": ".nii.gz"}


def totalsegmentator_weights() -> Path:
    """Return the folder into which TotalSegmentator downloads."""
    home = os.environ.get("TOTALSEG_HOME_DIR") or Path.home() / ".totalsegmentator"
    return Path(os.environ.get("TOTALSEG_WEIGHTS_PATH") or Path(home, "nnunet/results"))


def dataset_of(model: Path | str) -> Json:
    """Return a model's dataset.json. That of a model in parts needs none of its weights."""
    found = Description.find(model)
    return found[0].dataset if found else Model.open(model).dataset


@dataclass(frozen=True)
class Part:
    """One network. The labels of its configuration have the names and values of the whole model."""

    model: Model
    configuration: Configuration


@dataclass(frozen=True)
class WholeModel:
    """Parts in the order in which they overwrite each other, and perhaps a `coarse` one that says where to run them.

    Attributes:
        source: What opens it again, from any working directory.
        dataset: The dataset.json of its results.
    """

    source: Path | str
    dataset: Json
    parts: tuple[Part, ...]
    coarse: Part | None = None
    description: Description | None = None

    @classmethod
    def open(cls, model: Path | str, folds: Sequence[int | str] | None = None, checkpoint: str = CHECKPOINT) -> Self:
        """Open a model folder, "starter", or whatever `Description.find` takes."""
        if (found := Description.find(model)) is None:
            single = Model.open(model, folds, checkpoint)
            return cls(single.folder.resolve(), single.dataset, (Part(single, single.configuration),))
        description, root = found
        if missing := [entry.model for entry in description.parts if not _folder(entry, root)]:
            advice = f" Fetch the weights with: {description.fetch}" if description.fetch else ""
            raise FBPError(f"{root} lacks {', '.join(missing)}.{advice}")
        entries = [*description.parts, *[entry for entry in description.coarse if _folder(entry, root)][:1]]
        parts = thread_map(lambda entry: _open_part(entry, description, root, folds, checkpoint), entries)
        if len({(len(part.configuration.channels), part.configuration.previous_stage) for part in parts}) > 1:
            raise FBPError("The parts of a model must take the same channels.")
        count, source = len(description.parts), Path(model).resolve() if Path(model).exists() else model
        return cls(source, description.dataset, tuple(parts[:count]), next(iter(parts[count:]), None), description)

    @property
    def labels(self) -> Labels:
        """What the values of its label maps mean."""
        return Labels.from_dataset(self.dataset)


def _folder(entry: _Entry, root: Path) -> Path | None:
    path = root.absolute() / entry.model
    pattern = path.relative_to(path.anchor) if Path(entry.model).is_absolute() else entry.model
    matches = sorted((Path(path.anchor) if Path(entry.model).is_absolute() else root).glob(str(pattern)))
    return path if path.is_dir() else next(iter(matches), None)


def _open_part(
    entry: _Entry, description: Description, root: Path, folds: Sequence[int | str] | None, checkpoint: str
) -> Part:
    model = Model.open(_folder(entry, root) or root, folds or entry.folds, checkpoint)
    with naming(model.folder):
        configuration = replace(
            model.configuration, labels=_mapped(model.configuration.labels, entry, description.labels)
        )
    if description.tool == "totalsegmentator":
        own = {"image_interpolation": _LINEAR, "score_interpolation": _LINEAR}
        configuration = replace(configuration, orientation="RAS", zooms=True, **own)  # type: ignore[arg-type]
    return Part(model, configuration)


def _mapped(own: Labels, entry: _Entry, labels: dict[str, int]) -> Labels:
    """Return a part's labels under the whole model's names and values. Its other classes become background."""
    if own.has_regions:
        raise FBPError("A model with regions cannot be a part of another.")
    names = {value: name for name, value in labels.items()}
    values = entry.values or tuple(labels.get(same_name(name, labels) or "", 0) for name in own.names[1:])
    used = list(filter(None, values))
    if len(values) != len(own.names) - 1:
        raise FBPError(f"It has {len(own.names) - 1} classes, but the parts file gives it {len(values)} values.")
    if not used or len(set(used)) < len(used) or set(used) - names.keys():
        raise FBPError("Its classes must match different labels of the parts file, by their names or by `values`.")
    return Labels(
        tuple(names.get(v, "background") for v in (0, *values)), (0, *values), tuple((v,) for v in (0, *values)), False
    )
