"""Giving a scan to the network the right way round.

If a model's plans do not say how its training scans were stored, orientations are tried on a few tiles of each scan.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations, product

from atlas.maps import is_lesion
from atlas.space import Matrix
from nnunet_fbp._support.floats import Floats
from nnunet_fbp._support.threads import thread_imap
from nnunet_fbp.predict.inputs import InputScan, LoadedModel, LoadedNetwork
from nnunet_fbp.predict.orientation.probes import Probe, Prober, Score
from nnunet_fbp.predict.survey import Placement, Survey
from nnunet_fbp.preprocessing.geometry import Geometry

_USUAL = "LPS", "RAS", "LAS", "RPS", "LPI", "RAI", "LAI", "RPI"  # as converters store axial slices
_ALL = tuple("".join(code) for axes in permutations(("LR", "PA", "SI")) for code in product(*axes))
_CONTENDER = 0.3  # of the best evidence so far. Orientations with less get no further tile.
_CLEAR_LEAD = 1.15  # times the evidence of the scan as stored
_PLAUSIBLE_AGREEMENT, _GOOD_AGREEMENT = 0.25, 0.55  # The right orientation has 0.6 to 0.95 for a good model.
_SURE = 0.95  # a good model's confidence in the right orientation
# Without boxes, the network must also label an organ's worth, and be less in doubt than as stored.
_LEAST_SURE_ML, _LESS_DOUBT = 100.0, 0.9


@dataclass(frozen=True)
class FoundOrientation:
    """The orientation in which a scan is given to the network, and the evidence for those that came nearest.

    It `is_clear` if the evidence speaks for it, and `is_poor` if the organs miss their boxes even so.
    A `rival` fitted better, but not so clearly as to overrule the scan as stored.
    """

    code: str
    evidence: dict[str, float]
    is_clear: bool
    is_poor: bool
    rival: str | None


def orient(
    scan: InputScan,
    data: Floats,
    geometry: Geometry,
    survey: Survey,
    placement: Placement,
    network: LoadedNetwork,
    model: LoadedModel,
) -> tuple[Floats, Geometry, FoundOrientation | None]:
    """Return the network's input and its geometry. They are those given, unless the model needs others."""
    configuration, found = network.configuration, None
    # For lesions alone, more labelled volume is no sign of a better orientation.
    is_sought = configuration.orientation is None and not all(map(is_lesion, configuration.labels.organs))
    if is_sought and model.settings.find_orientation and survey.body.width_mm:
        boxes = {name: box for name, box in placement.sure_boxes.items() if name in network.organs}
        with model.turn:
            found = _search(Prober(data, geometry, boxes, network, network.open()), survey)
    if found and found.code != survey.grid.orientation:
        data, geometry = scan.preprocess(replace(configuration, orientation=found.code))
    return data, geometry, found


def _search(prober: Prober, survey: Survey) -> FoundOrientation | None:
    stored = survey.grid.orientation
    if len(codes := _distinct([stored, *_USUAL], prober)) == 1:
        return None
    centres_mm = prober.centres_mm(survey.body)
    scores = _race(codes, centres_mm, prober)
    best = max(scores, key=lambda code: scores[code].evidence)
    if prober.boxes and (scores[best].agreement or 0) < _GOOD_AGREEMENT and scores[best].confidence < _SURE:
        others = _distinct([*codes, *_ALL], prober)[len(codes) :]
        scores = _race([*dict.fromkeys([stored, best]), *others], centres_mm, prober)
        best = max(scores, key=lambda code: scores[code].evidence)
    chosen = best if _is_clearly_better(scores[best], scores[stored]) else stored
    is_clear = chosen == best and _is_plausible(scores[best])
    evidence = {code: round(score.evidence, 1) for code, score in scores.items()}
    is_poor = bool(prober.boxes) and not _is_plausible(scores[chosen])
    return FoundOrientation(
        chosen, evidence, is_clear, is_poor, best if best != chosen and _is_plausible(scores[best]) else None
    )


def _distinct(codes: Iterable[str], prober: Prober) -> list[str]:
    """Return the first of each set of orientations that the network cannot tell apart, as it learnt their mirroring."""
    learnt = {axis + 3 - len(prober.network.configuration.patch_size) for axis in prober.network.learnt_mirrors}
    first: dict[object, str] = {}
    for code in codes:
        geometry = prober.geometry(code)
        first.setdefault((geometry.axes, frozenset(geometry.flipped) - learnt), code)
    return list(first.values())


def _race(codes: Sequence[str], centres_mm: Sequence[Matrix], prober: Prober) -> dict[str, Score]:
    """Probe place after place, dropping the orientations that fall far behind. The first is never dropped."""
    probes: dict[str, list[Probe]] = {code: [] for code in codes}
    workers, scores = prober.runner.workers, {}
    for number, centre_mm in enumerate(centres_mm):
        results = list(thread_imap(partial(prober.probe, centre_mm=centre_mm), probes, workers))
        probes = {code: [*earlier, new] for (code, earlier), new in zip(probes.items(), results, strict=True)}
        scores = {code: prober.score(own) for code, own in probes.items()}
        best = max(scores.values(), key=lambda score: score.evidence)
        if _is_plausible(best) or number:
            least = _CONTENDER * best.evidence
            probes = {code: own for code, own in probes.items() if code == codes[0] or scores[code].evidence >= least}
        if len(probes) == 1:
            break
    return scores


def _is_plausible(score: Score) -> bool:
    if score.agreement is None:
        return score.sure_ml >= _LEAST_SURE_ML and score.confidence >= _SURE
    return score.agreement >= _PLAUSIBLE_AGREEMENT


def _is_clearly_better(score: Score, stored: Score) -> bool:
    is_surer = score.agreement is not None or 1 - score.confidence < _LESS_DOUBT * (1 - stored.confidence)
    return _is_plausible(score) and is_surer and score.evidence > _CLEAR_LEAD * stored.evidence
