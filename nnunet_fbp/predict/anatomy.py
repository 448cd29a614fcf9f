"""What a label's name tells of the anatomy, for models that bring no atlas."""

import re

from nnunet_fbp.model.labels import same_name
from nnunet_fbp.model.parts import dataset_of

# Round figures for adults, under the names of the shipped localizer's boxes where it has one
ADULT_ML = {
    "lung_left": 2000.0,
    "lung_right": 2300.0,
    "liver": 1600.0,
    "spleen": 220.0,
    "kidney_left": 170.0,
    "kidney_right": 170.0,
}
_IN_TRUNK = re.compile(
    r"lung|pulmon|liver|hepat|spleen|kidney|renal|psoas|pancrea|heart|stomach|bowel|colon|duoden|bladder|prostat"
)
_BEYOND_TRUNK = re.compile(
    r"brain|cerebr|crani|skull|head|neck|eye|optic|mandib|maxill|tooth|teeth|sinus|parotid|pharyn|laryn|cochlea|femur"
    r"|femor|tibia|fibula|patella|knee|thigh|foot|tars|humer|ulna|radius|carp|hand|limb|bone|muscle|fat|skin|body"
)
_WHOLE_ORGANS = *ADULT_ML, "lung", "lungs", "kidney", "kidneys", "bladder", "psoas_left", "psoas_right"


def is_whole_organ(label: str) -> bool:
    """Tell whether a label is of a kind that is measured to lose nothing by fewer tiles.

    Those are large organs and TotalSegmentator's 117 classes. Its authors found that airways do lose.
    """
    return bool(same_name(label, _WHOLE_ORGANS) or same_name(label, dataset_of("totalsegmentator")["labels"]))


def is_in_trunk(label: str) -> bool:
    """Tell whether a label can only be in a chest, an abdomen or a pelvis."""
    return bool(_IN_TRUNK.search(label.lower()))


def is_beyond_trunk(label: str) -> bool:
    """Tell whether a label can be in a head or a limb."""
    return bool(_BEYOND_TRUNK.search(label.lower())) and not is_in_trunk(label)
