"""Lets nnU-Net find the plugin's classes by name.

nnU-Net has no entry points: it searches its own folders with one function. `install` runs at every
start of Python, from a .pth file, and wraps that function if and when its module is imported.
"""

import sys

TYPE_CHECKING = False  # Importing typing would slow every start of Python.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_SEARCH_MODULE = "nnunetv2.utilities.find_class_by_name"
# (the package that nnU-Net searches, class name) -> the module that defines it
_CLASSES = {
    ("nnunetv2.experiment_planning", "FBPFingerprintExtractor"): "nnunet_fbp.plugin.planning.fingerprint",
    ("nnunetv2.experiment_planning", "FBPPlanner"): "nnunet_fbp.plugin.planning.planner",
    ("nnunetv2.preprocessing", "FBPPreprocessor"): "nnunet_fbp.plugin.planning.preprocessor",
    ("nnunetv2.training.nnUNetTrainer", "FBPTrainer"): "nnunet_fbp.plugin.training.trainer",
}


def _wrap_search(module: ModuleType) -> None:
    from functools import wraps
    from importlib import import_module

    search = module.recursive_find_python_class

    @wraps(search)
    def find(folder: str, class_name: str, current_module: str, *args: Any, **kwargs: Any) -> Any:
        # The fingerprint is taken before the planner is looked up, so only the command line tells whom it is for.
        if class_name == "DatasetFingerprintExtractor" and {"FBPPlanner", "-pl=FBPPlanner"} & set(sys.argv):
            class_name = "FBPFingerprintExtractor"
        if home := _CLASSES.get((current_module, class_name)):
            import_module("nnunet_fbp._support.errors").print_plainly()
            return getattr(import_module(home), class_name)
        return search(folder, class_name, current_module, *args, **kwargs)

    vars(module)["recursive_find_python_class"] = find


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _SEARCH_MODULE:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: ModuleType) -> None:
                execute(module)
                _wrap_search(module)

            vars(spec.loader)["exec_module"] = execute_and_wrap
        return spec


def install() -> None:
    """Watch for the import of nnU-Net's class search."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
