"""Organ boxes from a triple-branch FCN (after Xu et al. 2019). It stands alone, and imports torch only to run.

`Localizer.load().locate(scan)` finds boxes with the shipped weights, and `localizer.training.train` makes new ones.
"""

from localizer.boxes import LocalizerError, OrganBox
from localizer.design import Design
from localizer.model import Localizer

__all__ = ["Design", "Localizer", "LocalizerError", "OrganBox"]
