"""Run nnU-Net on another site's CT.

Python imports this file at every start, so the public names load only when they are used.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nnunet_fbp.adaptation import adapt as adapt
    from nnunet_fbp.adaptation import compare as compare
    from nnunet_fbp.adaptation import profile as profile
    from nnunet_fbp.errors import FBPError as FBPError
    from nnunet_fbp.evaluation.report import report as report
    from nnunet_fbp.evaluation.scoring import evaluate as evaluate
    from nnunet_fbp.kernel.profile import Profile as Profile
    from nnunet_fbp.predict.predictor import Predictor as Predictor

_HOMES = {
    "FBPError": "errors",
    "Predictor": "predict.predictor",
    "Profile": "kernel.profile",
    "adapt": "adaptation",
    "compare": "adaptation",
    "evaluate": "evaluation.scoring",
    "profile": "adaptation",
    "report": "evaluation.report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
