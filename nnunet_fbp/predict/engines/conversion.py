"""A torch network as the engines take it: with a wide head set apart, and converted once for OpenVINO."""

import io
import logging
import sys
import threading
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from nnunet_fbp._support.cache import cached
from nnunet_fbp._support.floats import Floats

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

_exporting = threading.Lock()


@dataclass(frozen=True, eq=False)
class Head:
    """A network's last layer, as a row of weights and then a bias for each class.

    118 classes of a 128³ tile take 1 GB. Their 32 features take a quarter, and give logits block by block.
    """

    rows: Floats

    def __call__(self, features: Floats) -> Floats:
        logits = self.rows[:, :-1] @ np.moveaxis(features, 0, -1).reshape(-1, len(features)).T
        logits += self.rows[:, -1:]
        return logits.reshape(-1, *features.shape[1:])


@dataclass(frozen=True)
class Network:
    """A torch network that is built only if it must be. `key` names its weights and layers for the cache."""

    build: Callable[[], torch.nn.Module]
    input_shape: tuple[int, ...]  # without the batch
    key: object = None
    as_is: bool = False  # forbids rearranging it

    def parts(self) -> tuple[torch.nn.Module, Head | None]:
        """Build the network. If it has more classes than features, its head is taken off."""
        import torch

        module: Any = self.build()
        if self.as_is or not _is_nnunets(module):
            return module, None
        last = module.decoder.seg_layers[-1]
        if last.out_channels <= last.in_channels:
            return module, None
        module.decoder.seg_layers[-1] = torch.nn.Identity()
        return module, Head(torch.column_stack([last.weight.flatten(1), last.bias]).detach().numpy())


def _is_nnunets(module: torch.nn.Module) -> bool:
    """Tell a U-Net that is known to end in its head."""
    return type(module).__module__ == "dynamic_network_architectures.architectures.unet"


@cache
def import_openvino() -> Any:
    """Import OpenVINO without its usage reporting, which would otherwise send an event at import."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def converted(network: Network) -> tuple[bytes, bytes, Head | None]:
    """Return OpenVINO's graph and weights of a network, and its head if that is set apart."""
    key = ["openvino", import_openvino().__version__, network.key, network.input_shape, network.as_is]
    archive = zipfile.ZipFile(io.BytesIO(cached(key, lambda: _convert(network)) if network.key else _convert(network)))
    head = Head(np.load(archive.open("head.npy"))) if "head.npy" in archive.namelist() else None
    return archive.read("model.xml"), archive.read("model.bin"), head


def _convert(network: Network) -> bytes:
    import torch

    ov = import_openvino()
    from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder

    from nnunet_fbp.predict.engines.decoder import MergedDecoder

    log.info("Compiling the network for this processor. Later runs start faster.")
    module: Any
    (module, head), shape = network.parts(), [1, *network.input_shape]
    if _is_nnunets(module) and type(module.decoder).__name__ == "UNetDecoder" and not network.as_is:
        module.decoder = MergedDecoder(module.decoder)
    buffer = io.BytesIO()
    with _exporting, warnings.catch_warnings(action="ignore"), torch.no_grad(), TemporaryDirectory() as folder:
        program = torch.export.export(module.eval(), (torch.empty(shape),))
        # The front end is used directly, since convert_model reads this program's command line.
        frontend = ov.frontend.FrontEndManager().load_by_framework("pytorch")
        decoder = TorchFXPythonDecoder.from_exported_program(
            program, dynamic_shapes=False
        )  # must outlive the conversion
        graph = frontend.load(decoder)
        ov.save_model(frontend.convert(graph), Path(folder, "model.xml"), compress_to_fp16=False)
        if head:
            np.save(Path(folder, "head.npy"), head.rows)
        with zipfile.ZipFile(buffer, "w") as archive:
            for path in Path(folder).iterdir():
                archive.write(path, path.name)
    return buffer.getvalue()
