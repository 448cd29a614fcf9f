"""The prior on true labels, planted strays and planted tumours, for scans that its atlas has not seen."""

from argparse import Namespace
from collections import Counter, defaultdict

import cc3d
import numpy as np
import SimpleITK as sitk
from common import LABELS, cuts, full_resolution, labelled, parser, read_organs, run_parts, table, torso_folds
from scipy.spatial import KDTree

from atlas import Atlas, Prior, body_mask, build_atlas
from nnunet_fbp.evaluation.metrics import dice
from nnunet_fbp.scans.grid import Grid

FAR_MM = 60
RADII_MM = 6, 18
SIDES = {1: 2, 2: 1, 5: 6, 6: 5, 7: 8, 8: 7}


def ball(shape: tuple[int, ...], spacing: np.ndarray, centre_mm: np.ndarray, radius_mm: float) -> np.ndarray:
    z, y, x = (np.arange(n) * mm - middle for n, mm, middle in zip(shape, spacing, centre_mm, strict=True))
    return z[:, None, None] ** 2 + y[:, None] ** 2 + x**2 <= radius_mm**2


def planted(scan: sitk.Image, truth: np.ndarray, rng: np.random.Generator) -> list[tuple[str, int, np.ndarray]]:
    """Return for each organ a blob in the body far from it, and one inside its partner."""
    spacing = np.array(scan.GetSpacing()[::-1])
    places = np.argwhere(sitk.GetArrayFromImage(body_mask(scan))[:, ::4, ::4]) * (spacing * [1, 4, 4])
    blobs, taken = [], np.zeros(truth.shape, bool)
    for value in LABELS.values():
        radius = rng.uniform(*RADII_MM)
        own = np.argwhere(truth[:, ::2, ::2] == value) * (spacing * [1, 2, 2])
        candidates = rng.choice(places, 200)
        if len(own):
            candidates = candidates[KDTree(own).query(candidates)[0] >= FAR_MM + radius]
        kind = "far from the organ" if len(own) else "organ out of view"
        options = [(kind, ball(truth.shape, spacing, centre, radius)) for centre in candidates[:1]]
        if (partner := truth == SIDES.get(value, -1)).any():
            centre = rng.choice(np.argwhere(partner)) * spacing
            options.append(("wrong side", ball(truth.shape, spacing, centre, radius) & partner))
        for kind, mask in options:
            if mask.any() and not (mask & taken).any():
                taken |= mask
                blobs.append((kind, value, mask))
    return blobs


def with_tumours(labels: sitk.Image, count: int, rng: np.random.Generator) -> sitk.Image:
    """Return labels with balls in the liver (9) and in the kidneys (10)."""
    values, spacing = sitk.GetArrayFromImage(labels), np.array(labels.GetSpacing()[::-1])
    for value, hosts in ((9, [3]), (10, [5, 6])):
        for centre in rng.choice(np.argwhere(np.isin(values, hosts)), count) * spacing:
            values[ball(values.shape, spacing, centre, rng.uniform(8, 25))] = value
    return Grid.of(labels).image(values)


def tumours(args: Namespace) -> None:
    """The labels' names do not say that they are tumours."""
    held_out, *others = ([labelled(case / "ct.nii.gz") for case in fold] for fold in torso_folds(args.data))
    rng, kept, planted_count = np.random.default_rng(0), 0, 0
    cases = ((scan, with_tumours(labels, 1 + (rng.random() < 0.2), rng)) for fold in others for scan, labels in fold)
    atlas = build_atlas(cases, LABELS | {"nine": 9, "ten": 10})
    for scan, labels in held_out:
        before = with_tumours(labels, 4, rng)
        a, b = map(sitk.GetArrayFromImage, (before, Prior.of(scan, [atlas]).review(before)[0]))
        pieces = cc3d.connected_components(a * (a > 8))
        planted_count += pieces.max()
        kept += pieces.max() - np.count_nonzero(np.unique(pieces[a != b]))
    print(f"{kept} of {planted_count} tumours are kept whole. No limit: {', '.join(atlas.unlimited)}.\n")


def blobs(args: Namespace) -> None:
    data = args.data
    folds = [[(case / "ct.nii.gz", case / "labels.nii.gz") for case in fold] for fold in torso_folds(data)]
    rng = np.random.default_rng(0)
    scores, removed, skipped, counts = defaultdict(list), defaultdict(list), Counter(), Counter()
    marked = Counter()

    def try_on(name: str, kind: str, atlas: Atlas, scan: sitk.Image, labels: sitk.Image) -> None:
        prior, truth = Prior.of(scan, [atlas]), sitk.GetArrayFromImage(labels)
        counts[kind] += 1
        reviewed, review = prior.review(labels)
        skipped[kind] += review.skip_reason is not None
        marked[kind] += bool(review.marks)
        result = sitk.GetArrayFromImage(reviewed)
        for organ, value in LABELS.items():
            if (truth == value).any():
                scores[organ].append(score := dice(truth == value, result == value))
                if score < 0.97:
                    print(f"{name} ({kind}): {organ} {score:.3f}, {np.sum(truth == value)} voxels")
        blobs, spoilt = planted(scan, truth, rng), truth.copy()
        for _, value, mask in blobs:
            spoilt[mask] = value
        image = sitk.GetImageFromArray(spoilt)
        image.CopyInformation(labels)
        result = sitk.GetArrayFromImage(prior.review(image)[0])
        for blob_kind, value, mask in blobs:
            removed[blob_kind].append(np.mean(result[mask] == value) < 0.5)

    for k, fold in enumerate(folds):
        others = [case for other in folds if other is not fold for case in other]
        atlas = build_atlas(((sitk.ReadImage(scan), read_organs(labels)) for scan, labels in others), LABELS)
        for scan, labels in fold:
            for kind, images in cuts(sitk.ReadImage(scan), read_organs(labels)).items():
                try_on(scan.parent.name, f"torso, {kind}", atlas, *images)
        for name, (scan, labels) in full_resolution(data).items() if k == 0 else ():
            try_on(name, "other real scans", atlas, sitk.ReadImage(scan), read_organs(labels))

    rows = [[organ, len(values), np.mean(values), np.min(values)] for organ, values in scores.items()]
    table(["True labels", "Scans", "Mean Dice", "Worst"], rows, 4)
    removed["all"] = [outcome for outcomes in removed.values() for outcome in outcomes]
    table(
        ["Planted blobs", "Count", "Removed"],
        [[kind, len(v), f"{np.mean(v):.1%}"] for kind, v in removed.items()],
    )
    table(["Scans", "Count", "Prior skipped", "Marked"], [[k, counts[k], skipped[k], marked[k]] for k in counts])


if __name__ == "__main__":
    run_parts(parser(__doc__), blobs, tumours)
