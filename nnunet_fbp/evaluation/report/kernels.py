"""What a report says and shows of one scan's kernel."""

from dataclasses import dataclass

import SimpleITK as sitk

from nnunet_fbp._support.files import Json
from nnunet_fbp.adaptation.decision import Target
from nnunet_fbp.adaptation.measuring import measure_scan
from nnunet_fbp.adaptation.profile import Measurement, Profile
from nnunet_fbp.evaluation.kernel_pictures import middle_crop
from nnunet_fbp.evaluation.report.slices import grey_picture
from nnunet_fbp.kernel.filtering import KernelFilter
from nnunet_fbp.kernel.fit import Fit
from nnunet_fbp.kernel.measure import Kernel, NoKernel


@dataclass(frozen=True)
class KernelView:
    """A scan's measurement, and the filter that takes it to the model's kernel."""

    measurement: Measurement | None = None
    filter: KernelFilter | None = None
    sigma_mm: float | None = None  # as fitted, even if too small to be applied

    @classmethod
    def of(cls, scan: sitk.Image | None, records: list[Json], reference: Profile | None) -> KernelView:
        """Take the measurement from a record if one has it, and else from the scan."""
        adapted = next((own for record in records if (own := record.get("adaptation", {})).get("kernel")), None)
        if adapted:
            thickness_mm, kernel = adapted["slice_thickness_mm"], Kernel.model_validate(adapted["kernel"])
            spacing_mm = adapted.get("slice_spacing_mm", thickness_mm)
            measurement = Measurement(kernel, spacing_mm, thickness_mm, "LPS", adapted["kernel_name"])
        elif scan is not None:
            measurement = measure_scan(scan)
        else:
            return cls()
        if not (reference and isinstance(measurement.kernel, Kernel)):
            return cls(measurement)
        decision = Target(reference).fit(measurement)
        return cls(measurement, decision.filter, decision.fit.fitted.sigma_mm if isinstance(decision.fit, Fit) else 0.0)

    def describe(self, record: Json, scan: sitk.Image | None) -> Json:
        """Return a sentence on what was found and done, and if a filter is in question, a crop before and after it."""
        done = record.get("adaptation", {})
        sigma_mm, shown, note = done.get("sigma_mm", 0), self.filter, None
        if "kernel" in done:
            text = f"The scan was {done['summary']}."
            is_same = shown and abs(shown.sigma_mm - sigma_mm) < 0.01
            shown = shown if is_same else KernelFilter.gaussian(sigma_mm) if sigma_mm else None
            if sigma_mm:
                how = "sharper" if sigma_mm > 0 else "softer"
                text = f"Its kernel is {how} than the target's, so it was {done['summary']}."
        elif self.measurement and isinstance(self.measurement.kernel, NoKernel):
            note = f"no kernel could be measured, as {self.measurement.kernel.reason}"
            text = "The scan shows no kernel, and was not filtered."
        elif shown:
            note = f"its kernel differs from the model's by σ = {shown.sigma_mm:.2f} mm: predict with --adapt"
            text = "Its kernel is unlike the model's, but it was not filtered. The second crop shows what --adapt does."
        else:
            known = "Its kernel matches the model's" if self.sigma_mm is not None else "No kernel was compared"
            text = f"{known}, and the scan was not filtered."
        crops = [grey_picture(middle_crop(scan, own)) for own in (None, shown)] if shown and scan is not None else []
        return {"text": text, "note": note, "crops": crops}
