"""Pictures of scans, labels, boxes and atlases, turned as a radiologist expects them."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from numpy.typing import NDArray
from PIL import Image

from atlas import Atlas
from atlas.space import corners_mm, grid_around, resampled
from localizer import OrganBox
from nnunet_fbp._support.files import Json, replacing
from nnunet_fbp.model.terminology import colour_of
from nnunet_fbp.scans.outputs import check_ending

_PLANES = {"axial": 0, "coronal": 1, "sagittal": 2}
_WINDOW_HU = -200, 300
_PIXELS = 300


def save_figure(figure: Figure, path: Path, stamp: str = "") -> None:
    """Write a figure whole, in the format of the path's ending."""
    check_ending(path, ".png", ".jpg", ".pdf", ".svg")
    with replacing(path) as partial:
        is_jpeg = path.suffix.lower() == ".jpg"
        note: Json = {"pil_kwargs": {"comment": stamp}} if is_jpeg else {"metadata": {"Creator": stamp}}
        figure.savefig(partial, dpi=110, **note)


def _colours(names: list[str]) -> dict[str, Any]:
    return {name: np.divide(colour_of(name), 255).tolist() for name in names}


def busiest_plane(labels: NDArray[Any], axis: int) -> int:
    """Return the plane across an axis that shows most organs, or the middle one if there are none."""
    planes = np.moveaxis(labels, axis, 0)
    shown = [np.sqrt(np.bincount(plane.ravel())[1:]).sum() for plane in planes]
    return int(np.argmax(shown)) if any(shown) else len(planes) // 2


def _legend(figure: Figure, colours: Mapping[str, Any]) -> None:
    handles = [Patch(color=colour, label=name.replace("$", r"\$")) for name, colour in colours.items()]
    if 0 < len(handles) <= 24:
        figure.legend(
            handles=handles, loc="outside lower center", ncols=int(figure.get_figwidth() / 1.7), frameon=False
        )


def _show(axes: Axes, plane: NDArray[Any], grid: sitk.Image, axis: int, **style: Any) -> None:
    """Draw a plane of an LPS grid in millimetres, with the head or the front at the top."""
    (low, high), (up, right) = np.sort(corners_mm(grid), 0)[[0, -1], ::-1], np.delete(range(3), axis)
    axes.imshow(plane, origin="lower", extent=(low[right], high[right], low[up], high[up]), **style)
    axes.set(ylim=(high[up], low[up]) if axis == 0 else (low[up], high[up]), xticks=[], yticks=[])


def _fine_grid(scan: sitk.Image) -> sitk.Image:
    corners = corners_mm(scan)
    return grid_around(corners, max(min(scan.GetSpacing()), float(np.ptp(corners, axis=0).max()) / _PIXELS))


def draw_labels(scan: sitk.Image, results: Mapping[str, sitk.Image], names: Mapping[str, int], path: Path) -> None:
    """Draw each label map over the scan, in the axial and coronal planes where the first shows most organs."""
    grid, colours = _fine_grid(scan), _colours(list(names))
    hu, maps = (
        resampled(scan, grid, outside=-1000),
        [resampled(labels, grid, nearest=True) for labels in results.values()],
    )
    table = np.zeros((max(names.values()) + 1, 4))
    table[list(names.values())] = [(*colours[name][:3], 0.5) for name in names]
    heights = hu.shape[1], hu.shape[0]
    size = max(3.2 * len(maps), 7), 3.2 * sum(heights) / hu.shape[2] + 1
    figure = Figure(size, layout="constrained")
    for axis, row in enumerate(figure.subplots(2, len(maps), squeeze=False, height_ratios=heights)):
        index = busiest_plane(maps[0], axis)
        for axes, title, labels in zip(row, results, maps, strict=True):
            _show(axes, hu.take(index, axis), grid, axis, cmap="gray", vmin=_WINDOW_HU[0], vmax=_WINDOW_HU[1])
            _show(axes, table[labels.take(index, axis)], grid, axis, interpolation="nearest")
            axes.set_title("" if axis else title, parse_math=False)
    _legend(figure, colours)
    save_figure(figure, path)


def draw_boxes(scan: sitk.Image, boxes: Mapping[str, OrganBox], path: Path, stamp: str = "") -> None:
    """Draw boxes over the scan's mean along each axis."""
    grid, colours = _fine_grid(scan), _colours(list(boxes))
    hu = resampled(scan, grid, outside=-1000).clip(-600, 700)
    figure = Figure((12, 6), layout="constrained")
    for axes, (title, axis) in zip(figure.subplots(1, 3), _PLANES.items(), strict=True):
        _show(axes, np.exp(hu / 300).mean(axis) ** 0.7, grid, axis, cmap="gray")
        axes.set_title(title)
        for name, box in boxes.items():
            (up, right), (top, far) = np.delete(box.corners_mm[:, ::-1], axis, 1)
            axes.add_patch(
                Rectangle((right, up), far - right, top - up, fill=False, color=colours[name], linewidth=1.5)
            )
    _legend(figure, colours)
    save_figure(figure, path, stamp)


def draw_atlas(atlas: Atlas, path: Path, stamp: str = "") -> None:
    """Draw each organ's frequency over the mean body, with the outline of where it is plausible."""
    body, colours = (sitk.GetArrayViewFromImage(atlas.template), _colours([organ.name for organ in atlas.organs]))
    figure = Figure((12, 7), layout="constrained")
    for axes, (title, axis) in zip(figure.subplots(1, 3), _PLANES.items(), strict=True):
        _show(axes, np.abs(body).mean(axis), atlas.template, axis, cmap="gray")
        axes.set_title(title)
        for organ_map, colour in zip(atlas.maps.max(axis + 1), colours.values(), strict=True):
            shades = ListedColormap([(*colour[:3], alpha) for alpha in np.linspace(0, 0.8, 32)])
            _show(axes, organ_map, atlas.template, axis, cmap=shades, vmin=1, vmax=255)
            axes.contour(
                organ_map > 0,
                [0.5],
                colors=[colour],
                linewidths=0.7,
                origin="lower",
                extent=axes.images[0].get_extent(),
            )
    figure.suptitle(f"Mean of {atlas.scans} scans. Shade: how often an organ is there. Line: where it is plausible.")
    _legend(figure, colours)
    save_figure(figure, path, stamp)


def data_uri(picture: Image.Image, kind: str, **options: Any) -> str:
    """Return a picture as text that a page can hold."""
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
