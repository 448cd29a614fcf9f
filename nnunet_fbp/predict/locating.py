"""The localizer in the pipeline: which one is used, and which of its boxes stands for which label."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import SimpleITK as sitk

from atlas import Atlas
from localizer import Localizer, OrganBox
from nnunet_fbp.errors import FBPError
from nnunet_fbp.predict.conversion import Network
from nnunet_fbp.predict.engines import load_engine
from nnunet_fbp.predict.model import LOCALIZER_KEY, Model
from nnunet_fbp.predict.regions import box_name
from nnunet_fbp.predict.settings import Settings

Locate = Callable[[sitk.Image], dict[str, OrganBox]]


def compiled(localizer: Localizer) -> Locate:
    """Return `localizer.locate` on the CPU's fastest engine."""
    key = hashlib.sha256(localizer.to_bytes()).hexdigest()
    engine = load_engine(
        Network(lambda: localizer.network, localizer.design.input_shape, key), "cpu", one_at_a_time=True
    )
    return partial(localizer.locate, run=engine.run)


def organ_locator(
    model: Model, settings: Settings, organs: Mapping[str, tuple[int, ...]], atlases: Sequence[Atlas]
) -> Locate | None:
    """Return a function from a scan to the boxes of `organs`, or None if boxes would save nothing."""
    own = model.folds[0].attachments.get(LOCALIZER_KEY)
    localizer = (
        Localizer.from_bytes(own, model.folder)
        if own and not settings.localizer
        else Localizer.load(settings.localizer)
    )
    table = {**model.plans.get("fbp", {}).get("boxes", {}), **settings.boxes}
    if unknown := (table.keys() - model.configuration.labels.organs.keys()) | (
        set(table.values()) - set(localizer.organs)
    ):
        raise FBPError(
            f"The table of boxes names {', '.join(sorted(unknown))}. It must take the model's labels to the "
            f"localizer's boxes: {', '.join(localizer.organs)}."
        )
    names = {organ: name for organ in organs if (name := table.get(organ) or box_name(organ, localizer.organs))}
    placed = {organ.value for atlas in atlases for organ in atlas.organs}
    if not names or any(organ not in names and not placed.issuperset(values) for organ, values in organs.items()):
        return None  # Some organ needs the whole body searched anyway.
    locate = compiled(localizer)

    def locate_organs(scan: sitk.Image) -> dict[str, OrganBox]:
        boxes = locate(scan)
        return {organ: boxes[name] for organ, name in names.items() if name in boxes}

    return locate_organs
