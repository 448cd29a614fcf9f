"""What one configuration of nnU-Net's plans asks for, read without importing nnU-Net (which takes seconds)."""

import json
import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from nnunet_fbp._support.cache import cached
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json
from nnunet_fbp.model.labels import Labels
from nnunet_fbp.model.plans import PluginPlans

REORIENTING_READERS = {"SimpleITKIOWithReorient": "RAS", "NibabelIOWithReorient": "RAS"}
_ANISOTROPY = 3  # nnU-Net's ANISO_THRESHOLD


@dataclass(frozen=True)
class Interpolation:
    """Spline orders of a resampling function. `order_z` holds along a much coarser axis."""

    order: int
    order_z: int
    separate_z: bool | None

    @classmethod
    def from_plans(cls, function: str, kwargs: Json) -> Self:
        """Read the name and arguments of one of nnU-Net's resampling functions."""
        separate_z = kwargs.get("force_separate_z")
        if function == "resample_data_or_seg_to_shape":
            orders = kwargs.get("order", 3), kwargs.get("order_z", 0)
            if set(orders) <= {0, 1, 3}:
                return cls(*orders, separate_z)
        elif function == "resample_torch_fornnunet":
            return cls(1, int(kwargs.get("aniso_axis_mode") == "linear"), separate_z)
        elif function in ("resample_torch_simple", "no_resampling_hack"):
            return cls(1, 1, False)
        raise FBPError(f"The plans resample with {function} {kwargs}, which is not supported.")

    def orders(self, from_mm: tuple[float, ...], to_mm: tuple[float, ...]) -> list[int]:
        """Return the order along each axis, by nnU-Net's rule."""
        orders = [self.order] * 3
        for spacing in (from_mm, to_mm):
            uneven = max(spacing) / min(spacing) > _ANISOTROPY
            if uneven if self.separate_z is None else self.separate_z:
                if spacing.count(max(spacing)) == 1:
                    orders[spacing.index(max(spacing))] = self.order_z
                break
        return orders


@dataclass(frozen=True)
class Channel:
    """How one input channel is normalised."""

    scheme: str
    masked: bool
    statistics: Json

    @property
    def is_ct(self) -> bool:
        """Whether the plans treat the channel as HU."""
        return self.scheme == "CTNormalization"


@dataclass(frozen=True)
class Configuration:
    """The way from a scan to the network and back. Axes are the network's."""

    spacing_mm: tuple[float, ...]  # two values for a 2-D network, and 0 for an axis that is not resampled
    patch_size: tuple[int, ...]
    transpose: tuple[int, ...]
    orientation: str | None
    channels: tuple[Channel, ...]
    labels: Labels
    image_interpolation: Interpolation
    score_interpolation: Interpolation
    previous_stage: str | None
    architecture: Json
    resamples: bool = True
    zooms: bool = False  # whether scans are resampled as TotalSegmentator does, before they are clipped
    custom_preprocessor: Callable[..., Any] | None = None  # see preprocessing/custom.py

    @classmethod
    def from_plans(cls, plans: Json, name: str, dataset: Json) -> Self:
        """Read the configuration `name` from the contents of plans.json and dataset.json."""
        values = inherited(plans["configurations"], name)
        if "architecture" not in values:
            values = json.loads(cached(["plans", values], partial(_converted, values)))
        statistics = plans.get("foreground_intensity_properties_by_modality")  # its name in the earliest plans
        statistics = statistics or plans["foreground_intensity_properties_per_channel"]
        recorded = section.profile.orientation if (section := PluginPlans.of(plans)) else None
        schemes = zip(values["normalization_schemes"], values["use_mask_for_norm"], strict=True)
        return cls(
            spacing_mm=tuple(mm or 0 for mm in values["spacing"]),
            patch_size=tuple(values["patch_size"]),
            transpose=tuple(plans["transpose_forward"]),
            orientation=REORIENTING_READERS.get(plans["image_reader_writer"], recorded),
            channels=tuple(Channel(*scheme, statistics[str(i)]) for i, scheme in enumerate(schemes)),
            labels=Labels.from_dataset(dataset),
            image_interpolation=Interpolation.from_plans(
                values["resampling_fn_data"], values["resampling_fn_data_kwargs"]
            ),
            score_interpolation=Interpolation.from_plans(
                values["resampling_fn_probabilities"], values["resampling_fn_probabilities_kwargs"]
            ),
            previous_stage=values.get("previous_stage"),
            architecture=values["architecture"],
            resamples=values["resampling_fn_data"] != "no_resampling_hack",
        )

    @property
    def ct_channels(self) -> list[int]:
        """The channels in HU. If none is named CT, the first is taken to be."""
        return [number for number, channel in enumerate(self.channels) if channel.is_ct] or [0]

    @property
    def slice_axis(self) -> int:
        """The network's axis that runs along the body. Scans of unknown orientation are taken to be axial."""
        return self.transpose.index(2 - (self.orientation or "LPS").replace("I", "S").index("S"))

    @property
    def normalises_tiles(self) -> bool:
        """Whether the network takes statistics from each tile, so that its labels depend on where the tiles lie."""
        return any(kind in str(self.architecture["arch_kwargs"].get("norm_op")) for kind in ("Instance", "Group"))

    @property
    def input_count(self) -> int:
        """The network's input channels. A cascade adds one for each label of its previous stage."""
        return len(self.channels) + (len(self.previous_labels) if self.previous_stage else 0)

    @property
    def previous_labels(self) -> list[int]:
        """The label values that a cascade's previous stage predicts."""
        return sorted({value for values in self.labels.members for value in values} - {0})


def _converted(values: Json) -> bytes:
    """Return a configuration that is older than nnU-Net 2.3 in today's form."""
    from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

    with warnings.catch_warnings(action="ignore"):
        return json.dumps(ConfigurationManager(deepcopy(values)).configuration).encode()


def inherited(configurations: Json, name: str) -> Json:
    """Return a configuration of the plans with all that it inherits."""
    if name not in configurations:
        raise FBPError(f"The plans have no configuration {name}, only {', '.join(configurations)}.")
    values: Json = configurations[name]
    others = {key: value for key, value in configurations.items() if key != name}
    return (inherited(others, values["inherits_from"]) if "inherits_from" in values else {}) | values
