"""All checks of one scan, and what they come to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from atlas.maps import is_lesion
from nnunet_fbp._support.files import Json
from nnunet_fbp.predict.anatomy import is_beyond_trunk, is_in_trunk
from nnunet_fbp.predict.checks import organs as of_organs
from nnunet_fbp.predict.checks import scan as of_scan
from nnunet_fbp.predict.inputs import LoadedModel
from nnunet_fbp.predict.labelling import Labelling
from nnunet_fbp.predict.quality import OrganResult
from nnunet_fbp.predict.survey import Placement, Survey
from nnunet_fbp.scans.scan import Remarks


@dataclass(frozen=True)
class Verdict:
    """The reasons to check a result, and the measurements of each organ. One that cannot be in the scan has none."""

    reasons: list[str]
    organs: Mapping[str, OrganResult]
    measurements: dict[str, Json]

    @property
    def word(self) -> str:
        """Either ok or check."""
        return "check" if self.reasons else "ok"


def judge(
    remarks: Remarks,
    survey: Survey,
    placement: Placement,
    labelling: Labelling,
    measurements: dict[str, Json],
    model: LoadedModel,
) -> Verdict:
    """Return the verdict from what each stage found."""
    organs, orientation = labelling.organs, labelling.orientation
    volumes_ml = {name: cells["volume_ml"] for name, cells in measurements.items()}
    reasons = [*remarks.warnings, *of_organs.check_gaps(remarks.gaps, organs, placement.sure_boxes, survey)]
    if filled := list(of_scan.fill_outside_body(survey)):
        reasons += filled
    elif not survey.position.has_trunk and _needs_trunk(model, labelling):
        reasons += [*of_scan.check_values(survey.body), *of_scan.check_continuity(survey)]
        reasons.append("nothing that the model knows is in view, as no chest, abdomen or pelvis is recognised")
        if of_scan.has_default_spacing(survey):
            reasons.append("the header's spacing of 1 × 1 × 1 mm may be wrong")
        real = {name: {} if is_in_trunk(name) else cells for name, cells in measurements.items()}
        return Verdict(reasons, {name: organ for name, organ in organs.items() if real[name]}, real)
    else:
        reasons += _check_scan(survey)
    if orientation and orientation.is_poor:
        reasons.append("the model fits the scan well in no orientation: give its own with --model-orientation")
    elif orientation and orientation.rival:
        reasons.append(f"the model's orientation may be {orientation.rival}: give its own with --model-orientation")
    if not any(volumes_ml.values()) and not all(map(is_lesion, volumes_ml)):
        reasons.append("nothing was labelled")
    typical_ml = model.typical_ml if survey.is_usual else {}
    reasons += of_organs.check_boxes(organs, volumes_ml, placement.boxes, survey)
    reasons += of_organs.check_prior(labelling.review)
    reasons += of_organs.check_quality(organs, measurements, typical_ml)
    return Verdict(reasons, organs, measurements)


def _check_scan(survey: Survey) -> Iterator[str]:
    if survey.position.is_judged and survey.position.has_trunk:
        yield from of_scan.check_position(survey)
        yield from of_scan.check_size(survey)
        yield from of_scan.check_values(survey.body)
    yield from of_scan.check_continuity(survey)


def _needs_trunk(model: LoadedModel, labelling: Labelling) -> bool:
    """Tell whether a model may be for trunks alone. Its labels' names, or an atlas that fits, can show otherwise."""
    if any(map(is_beyond_trunk, model.settings.organs)):
        return False
    return any(map(is_in_trunk, model.settings.organs)) or not labelling.has_prior
