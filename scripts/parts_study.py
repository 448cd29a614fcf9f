"""How many tiles the coarse pass saves TotalSegmentator, counted from its own labels of `example`.

The labels stand in for what the coarse model would find. No network is run, so no tile is added by growth.
"""

import numpy as np
import SimpleITK as sitk
from common import parser, respaced, table

from atlas import Body
from atlas.space import resampled
from nnunet_fbp._support.files import read_json
from nnunet_fbp.model.parts import KNOWN
from nnunet_fbp.predict.tiles.crop import CropPlan
from nnunet_fbp.predict.tiles.grid import TileGrid
from nnunet_fbp.preprocessing.boxes import whole
from nnunet_fbp.scans.grid import Grid

TOTAL = read_json(KNOWN / "totalsegmentator.json")
TILE, STEP, FIELD_MM = (128, 128, 128), 0.8, 500
CHOICES = {"all 117": None, "liver": {"liver"}, "kidneys": {"kidney_left", "kidney_right"}}


def widened(image: sitk.Image, fill: int) -> sitk.Image:
    """Return an image in a usual field of view. `example` was cut to the body."""
    rims = [round((FIELD_MM / image.GetSpacing()[axis] - image.GetSize()[axis]) / 2) for axis in (0, 1)] + [0]
    return sitk.ConstantPad(image, rims, rims, fill)


def tiles(scan: sitk.Image, labels: sitk.Image, wanted: set[str] | None) -> tuple[int, int]:
    """Return the tiles of the five parts over the whole scan, and those that the crop needs."""
    body, grid = Body.of(scan), Grid.of(respaced(scan, (1.5,) * 3, sitk.sitkNearestNeighbor))
    coarse, shape, needed = resampled(labels, body.mask, nearest=True).astype(int), grid.shape_zyx, 0
    for part in TOTAL["parts"]:
        related = {name: (value,) for name, value in TOTAL["labels"].items() if value in part["values"]}
        if organs := {name: values for name, values in related.items() if name in (wanted or related)}:
            region = CropPlan.after(coarse, organs, related, body).first(grid)
            needed += len(TileGrid.around(region.extent(), shape, TILE, STEP).tiles(region))
    return len(TOTAL["parts"]) * len(TileGrid.around(whole(shape), shape, TILE, STEP)), needed


if __name__ == "__main__":
    folder = parser(__doc__).parse_args().data / "example"
    ct, truth = (sitk.ReadImage(folder / f"{name}.nii.gz") for name in ("ct", "labels_117"))
    fields = {"as it is": (ct, truth), f"{FIELD_MM} mm": (widened(ct, -1000), widened(truth, 0))}
    counts = {(field, name): tiles(*fields[field], CHOICES[name]) for field in fields for name in CHOICES}
    rows = [[*key, *own, f"{np.divide(*own):.1f}x"] for key, own in counts.items()]
    table(["Field of view", "Organs", "Whole scan", "Cropped", "Saving"], rows)
