"""Which device runs a network."""

import ctypes
import logging
import os
from collections.abc import Sequence

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.predict.devices.host import Ensemble
from nnunet_fbp.predict.devices.seam import Runner
from nnunet_fbp.predict.engines.conversion import Network
from nnunet_fbp.predict.engines.loading import load_engine

log = logging.getLogger(__name__)


def find_device(name: str | None) -> str:
    """Return the device to use. Importing torch takes seconds, so it is asked only where a GPU's driver is."""
    if name == "cpu":
        return name
    if name is None:
        try:
            ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        except OSError:
            return "cpu"
    from nnunet_fbp._support.hardware import choose_device

    return str(choose_device(name))


def load_runner(
    folds: Sequence[Network], device: str, mirror_axes: tuple[int, ...] = (), *, full_precision: bool = False
) -> Runner:
    """Return a network's folds on OpenVINO for a CPU, and on torch for a GPU or if they will not convert."""
    if device == "cpu":
        try:
            engines = [load_engine(fold, full_precision=full_precision) for fold in folds]
            return Ensemble(engines, mirror_axes, len(folds[0].input_shape) == 3)
        except FBPError:
            raise
        except Exception as error:  # OpenVINO's failures share no class.
            log.warning("OpenVINO cannot run this network, so torch will, more slowly (%s).", str(error)[:200])
    from nnunet_fbp.predict.devices.resident import TorchRunner

    return TorchRunner(folds, device, mirror_axes, full_precision)
