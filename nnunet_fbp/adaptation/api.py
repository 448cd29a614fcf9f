"""`compare` and `adapt`, as Python calls them."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.adaptation.calibration import Calibration
from nnunet_fbp.adaptation.decision import Target
from nnunet_fbp.adaptation.measuring import Reference, measure_scan, measured_profile
from nnunet_fbp.adaptation.steps import Match
from nnunet_fbp.kernel.fit import Fit, fit_filter
from nnunet_fbp.scans.given import GivenScan, as_scan, in_kind_of

log = logging.getLogger(__name__)


def compare(a: Reference, b: Reference, *, gaussian: bool = False) -> Fit:
    """Fit the in-plane filter that turns A's reconstruction kernel into B's.

    Filtered back-projection gives the noise power spectrum NPS(f) = level · f · MTF(f)². The filter is
    therefore H(f) = c · √(NPS_B(f) / NPS_A(f)), where c gives H(0) = 1 and so takes out the dose.
    Edges show H(f) itself, and docs/methods.md tells how the two are weighed.

    Args:
        a: Scans, a profile or "soft", as `profile` takes them. Its largest group stands for it.
        b: The same, for the kernel to reach.
        gaussian: Forces the paper's form, H(f) = exp(-2π²σ²f²), with f in cycles/mm.

    Returns:
        The fit. Its `sigma_mm` is negative if B is the sharper, and 0 if the two cannot be told apart.

    Raises:
        FBPError: If a side shows no kernel, or the two were measured in no common way.

    Example:
        >>> compare(sharp_scan, soft_scan).sigma_mm > 0.5
        True
    """
    source, target = (measured_profile(side, role).groups[0].kernel for side, role in ((a, "A"), (b, "B")))
    if fit := fit_filter(source, target, gaussian=gaussian):
        return fit
    raise FBPError(f"A shows its kernel in {source.source} and B in {target.source}, which cannot be compared.")


def adapt(
    scan: GivenScan,
    reference: Reference | None = None,
    *,
    calibration: Calibration | Path | str | None = None,
    sigma_mm: float | None = None,
    match: Sequence[Match] = (),
    gaussian: bool = False,
) -> Any:
    """Return the scan as the reference's kernel would have reconstructed it (Huang et al. 2021, eq. 15).

    Args:
        scan: A CT in HU, on the grid on which it was reconstructed, in any kind that `Predictor.run` takes.
        reference: Scans, a profile or "soft", as `profile` takes them.
        calibration: The result of `calibrate`, or its file, to filter with in place of a fit to the reference.
        sigma_mm: A Gaussian to filter with in place of either, whatever the scan's kernel. A negative one sharpens.
        match: Also takes the "thickness" of the slices, or the "noise", to the reference's.
        gaussian: Forces the paper's Gaussian.

    Returns:
        The scan in its own kind and on its own grid, with each slice convolved with the filter of `compare`.
        One that is within the reference's range, or shows no kernel, is returned as it is.

    Raises:
        FBPError: If the scan is not in HU, or the reference shows no kernel.

    Example:
        >>> from SimpleITK import GetArrayFromImage
        >>> before, after = map(GetArrayFromImage, (sharp_scan, adapt(sharp_scan, soft_scan)))
        >>> bool(after[0, 95:105, 95:105].std() < before[0, 95:105, 95:105].std())
        True
    """
    target = Target.of(reference, calibration=calibration, sigma_mm=sigma_mm, match=match, gaussian=gaussian)
    image = as_scan(scan).image
    adaptation = target.fit(measure_scan(image))
    log.log(logging.WARNING if adaptation.warnings else logging.INFO, "%s", adaptation.describe())
    return in_kind_of(scan, adaptation.apply(image))
