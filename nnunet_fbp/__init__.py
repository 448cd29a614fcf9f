"""Run nnU-Net on another site's CT.

Python imports this file at every start, so the public names load only when they are used.
"""

__version__ = "0.2.0.dev0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nnunet_fbp._support.errors import FBPError as FBPError
    from nnunet_fbp.adaptation.api import adapt as adapt
    from nnunet_fbp.adaptation.api import compare as compare
    from nnunet_fbp.adaptation.calibration import Calibration as Calibration
    from nnunet_fbp.adaptation.calibration import calibrate as calibrate
    from nnunet_fbp.adaptation.measuring import profile as profile
    from nnunet_fbp.adaptation.profile import Profile as Profile
    from nnunet_fbp.evaluation.report.page import report as report
    from nnunet_fbp.evaluation.scoring import evaluate as evaluate
    from nnunet_fbp.predict.predictor import Predictor as Predictor
    from nnunet_fbp.workflows.distill import distill as distill
    from nnunet_fbp.workflows.measure import measure as measure

_HOMES = {
    "Calibration": "adaptation.calibration",
    "FBPError": "_support.errors",
    "Predictor": "predict.predictor",
    "Profile": "adaptation.profile",
    "adapt": "adaptation.api",
    "calibrate": "adaptation.calibration",
    "compare": "adaptation.api",
    "distill": "workflows.distill",
    "evaluate": "evaluation.scoring",
    "measure": "workflows.measure",
    "profile": "adaptation.measuring",
    "report": "evaluation.report.page",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
