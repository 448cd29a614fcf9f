"""The localizer in the pipeline: which one is used, and which of its boxes stands for which label."""

import hashlib
from functools import partial

import SimpleITK as sitk

from localizer import Localizer, OrganBox
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.model.folder import LOCALIZER_KEY, Model
from nnunet_fbp.model.labels import Labels, Organs, same_name
from nnunet_fbp.predict.engines.conversion import Network
from nnunet_fbp.predict.engines.loading import load_engine
from nnunet_fbp.predict.inputs import Locate
from nnunet_fbp.predict.settings import Options


def compiled(localizer: Localizer) -> Locate:
    """Return `localizer.locate` on the CPU's fastest engine."""
    key = hashlib.sha256(localizer.to_bytes()).hexdigest()
    network = Network(lambda: localizer.network, localizer.design.input_shape, key)
    return partial(localizer.locate, run=load_engine(network, one_at_a_time=True).run)


def organ_locator(model: Model, options: Options, labels: Labels, organs: Organs) -> Locate | None:
    """Return a function from a scan to the boxes of `organs`, or None if none of them has a box."""
    own = model.folds[0].attachments.get(LOCALIZER_KEY)
    given = options.localizer
    localizer = Localizer.from_bytes(own, model.folder) if own and not given else Localizer.load(given)
    table = (model.plugin_plans.boxes if model.plugin_plans else {}) | options.boxes
    if unknown := (table.keys() - labels.organs.keys()) | (set(table.values()) - set(localizer.organs)):
        raise FBPError(
            f"The table of boxes names {', '.join(sorted(unknown))}. It must take the model's labels to the "
            f"localizer's boxes: {', '.join(localizer.organs)}."
        )
    names = {organ: name for organ in organs if (name := table.get(organ) or same_name(organ, localizer.organs))}
    if not names:
        return None
    locate = compiled(localizer)

    def locate_organs(scan: sitk.Image) -> dict[str, OrganBox]:
        boxes = locate(scan)
        return {organ: boxes[name] for organ, name in names.items() if name in boxes}

    return locate_organs
