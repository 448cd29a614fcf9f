"""Run nnU-Net on another site's CT.

Python imports this file at every start, so the public names load only when they are used.
"""

__version__ = "0.2.0.dev0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nnunet_fbp._support.errors import FBPError as FBPError
    from nnunet_fbp.adaptation.decision import adapt as adapt
    from nnunet_fbp.adaptation.decision import compare as compare
    from nnunet_fbp.adaptation.measuring import profile as profile
    from nnunet_fbp.adaptation.profile import Profile as Profile
    from nnunet_fbp.evaluation.report.page import report as report
    from nnunet_fbp.evaluation.scoring import evaluate as evaluate
    from nnunet_fbp.predict.predictor import Predictor as Predictor

_HOMES = {
    "FBPError": "_support.errors",
    "Predictor": "predict.predictor",
    "Profile": "adaptation.profile",
    "adapt": "adaptation.decision",
    "compare": "adaptation.decision",
    "evaluate": "evaluation.scoring",
    "profile": "adaptation.measuring",
    "report": "evaluation.report.page",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
