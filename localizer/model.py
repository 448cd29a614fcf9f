"""A trained localizer, and its file."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import safetensors.numpy
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import special

from localizer.boxes import LocalizerError, OrganBox
from localizer.decoding import longest_run
from localizer.design import Design
from localizer.inputs import Floats, View, channels

if TYPE_CHECKING:
    from localizer.network import TripleBranch

SHIPPED = Path(__file__).parent / "shipped" / "organs.safetensors"
_FORMAT, _VERSION = "nnunet-fbp-localizer", 2

Run = Callable[[Floats], Floats]


@dataclass(frozen=True, eq=False)
class Localizer:
    """A design, the organs that it was trained on, and its weights."""

    design: Design
    organs: tuple[str, ...]
    weights: dict[str, NDArray[Any]]

    @classmethod
    def load(cls, path: Path | str | None = None) -> Self:
        """Read a localizer's file, by default the shipped one."""
        return cls.from_bytes(Path(path or SHIPPED).read_bytes(), path or SHIPPED)

    @classmethod
    def from_bytes(cls, content: bytes, source: object = "The localizer") -> Self:
        """Read what `to_bytes` wrote."""
        try:
            weights = safetensors.numpy.load(content)
            header = json.loads(weights.pop("header").tobytes())
            if header["format"] != _FORMAT or header["version"] not in (1, _VERSION):
                raise ValueError(f"its format is {header['format']} version {header['version']}")
            design = Design.model_validate({"least_width_mm": None} | header["design"])  # Version 1 magnified nothing.
            return cls(design, tuple(header["organs"]), weights)
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise LocalizerError(f"{source} is not a localizer that this version reads: {error}") from None

    def to_bytes(self, comment: str = "") -> bytes:
        """Return the localizer as safetensors, with a JSON header among the tensors."""
        header = {"format": _FORMAT, "version": _VERSION, "organs": self.organs, "design": self.design.model_dump()}
        tensors = self.weights | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
        return safetensors.numpy.save(tensors, {"comment": comment} if comment else None)

    @cached_property
    def network(self) -> TripleBranch:
        """The torch network, ready to predict."""
        import torch

        from localizer.network import TripleBranch

        network = TripleBranch(self.design, len(self.organs))
        try:
            network.load_state_dict({name: torch.tensor(values) for name, values in self.weights.items()})
        except RuntimeError:
            raise LocalizerError("The localizer's weights do not fit its design.") from None
        return network.eval()

    def locate(self, scan: sitk.Image, run: Run | None = None) -> dict[str, OrganBox]:
        """Find the box of each organ that is in view.

        Args:
            scan: A CT in HU, of any orientation and spacing.
            run: Takes one input to its logits, in place of torch.

        Returns:
            The boxes by organ, in LPS millimetres.

        Example:
            >>> box = Localizer.load().locate(scan)["lung_left"]
            >>> box.min_mm[2] < box.max_mm[2]
            True
        """
        return self.locate_in(View.of(scan, self.design), run)

    def locate_in(self, view: View, run: Run | None = None) -> dict[str, OrganBox]:
        """Do as `locate`, on a scan that is already averaged down."""
        starts, depth = view.window_starts(self.design), self.design.shape_zyx[0]
        curves = np.zeros((len(starts), len(self.organs), 3, max(view.hu.shape)))
        trust = np.zeros((len(starts), 1, curves.shape[-1]))
        for window, weights, start in zip(curves, trust, starts, strict=True):
            logits = (run or self._run)(channels(view.window(start, self.design), self.design))
            parts = np.split(special.expit(logits), np.cumsum(self.design.shape_zyx[:2]), -1)
            for axis, (part, first, size) in enumerate(zip(parts, start, view.hu.shape, strict=True)):
                index = np.arange(max(first, 0), min(first + part.shape[-1], size))
                window[:, axis, index] = part[:, index - first]
                if axis == 0:
                    weights[:, index] = np.minimum(index - first + 1, first + depth - index)
        along = curves[:, :, 0] * trust / np.maximum(trust.sum(0), 1)
        boxes = {}
        for number, organ in enumerate(self.organs):
            # Across the body, the window that sees most of the organ speaks for it.
            best = along[:, number].sum(-1).argmax()
            found = [longest_run(curve) for curve in (along[:, number].sum(0), *curves[best, number, 1:])]
            if len(runs := np.array([item for item in found if item])) == 3:
                boxes[organ] = view.to_box(runs[:, :2].T.clip(0, view.hu.shape), min(1.0, float(runs[:, 2].min())))
        return boxes

    def _run(self, values: Floats) -> Floats:
        import torch

        with torch.inference_mode():
            batch = torch.from_numpy(values)[None].contiguous(memory_format=torch.channels_last_3d)
            return np.asarray(self.network(batch)[0].numpy())
