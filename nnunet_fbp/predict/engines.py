"""What runs a network: OpenVINO on CPUs, and torch on GPUs or for what will not convert."""

import ctypes
import io
import logging
import os
import sys
import threading
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from nnunet_fbp.errors import FBPError
from nnunet_fbp.predict.cache import cached
from nnunet_fbp.predict.resample import Floats
from nnunet_fbp.threads import cpu_count

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

# Cores work best on a tile each, but each tile in flight takes about 400 bytes a voxel.
_VOXELS_IN_FLIGHT = 2**21


@dataclass(frozen=True)
class Network:
    """A torch network that is built only if it must be. `key` names its weights and layers for the cache."""

    build: Callable[[], "torch.nn.Module"]
    input_shape: tuple[int, ...]  # without the batch
    key: object = None


@dataclass(frozen=True)
class Engine:
    """Runs one input. `workers` threads may call `run`; each result holds until that thread's next call."""

    name: str
    run: Callable[[Floats], Floats]
    workers: int = 1
    release: Callable[[], None] = lambda: None


def find_device(name: str | None) -> str:
    """Return the device to use. Importing torch takes seconds, so it is asked only where a GPU's driver is."""
    if name == "cpu":
        return name
    if name is None:
        try:
            ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        except OSError:
            return "cpu"
    from nnunet_fbp.hardware import choose_device

    return str(choose_device(name))


def load_engine(network: Network, device: str, *, exact: bool = False, one_at_a_time: bool = False) -> Engine:
    """Return the fastest engine for a device. With `exact` it has nnU-Net's precision."""
    if device == "cpu":
        try:
            return _openvino_engine(network, exact, 1 if one_at_a_time else cpu_count())
        except FBPError:
            raise
        except Exception as error:  # OpenVINO's failures share no class.
            log.warning("OpenVINO cannot run this network, so torch will, more slowly (%s).", str(error)[:200])
    return torch_engine(network, device, exact=exact)


def torch_engine(network: Network, device_name: str, *, exact: bool = False) -> Engine:
    """Return an engine that runs channels-last, in half precision where the device has it."""
    import torch

    from nnunet_fbp.hardware import has_bf16

    device = torch.device(device_name)
    layout = torch.channels_last_3d if len(network.input_shape) == 4 else torch.channels_last
    module = network.build().to(device, memory_format=layout)  # type: ignore[call-overload]
    precision = torch.bfloat16 if device.type == "cpu" and has_bf16(device) and not exact else torch.float32
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        precision = torch.float16

    def run(tile: Floats) -> Floats:
        batch = torch.from_numpy(tile)[None].to(device)
        with torch.inference_mode():
            with torch.autocast(device.type, precision, enabled=precision != torch.float32):
                output = module(batch)
            if precision == torch.float16 and not output.isfinite().all():  # Some models overflow half precision.
                output = module(batch)
            return np.asarray(output[0].to(torch.float32, memory_format=torch.contiguous_format).cpu().numpy())

    return Engine(f"torch {device.type} {str(precision).removeprefix('torch.')}", run)


@cache
def import_openvino() -> Any:
    """Import OpenVINO without its usage reporting, which would otherwise send an event at import."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def _openvino_engine(network: Network, exact: bool, most_workers: int) -> Engine:
    ov = import_openvino()
    key = ["openvino", ov.__version__, network.key, network.input_shape]
    archive = zipfile.ZipFile(io.BytesIO(cached(key, lambda: _convert(network)) if network.key else _convert(network)))
    core = ov.Core()
    model = core.read_model(archive.read("model.xml"), archive.read("model.bin"))
    precision = "bf16" if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") and not exact else "f32"
    workers = max(1, min(most_workers, _VOXELS_IN_FLIGHT // prod(network.input_shape[1:])))
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": cpu_count(),
        "NUM_STREAMS": str(workers),
        "ENABLE_CPU_PINNING": False,  # Other parts of a run may share this computer.
    }
    compiled = core.compile_model(model, "CPU", settings)
    requests = threading.local()

    def run(tile: Floats) -> Floats:
        if not hasattr(requests, "own"):
            requests.own = compiled.create_infer_request()
        return np.asarray(requests.own.infer(tile[None], share_inputs=True, share_outputs=True)[0][0])

    return Engine(f"openvino {precision}", run, workers, compiled.release_memory)


def _convert(network: Network) -> bytes:
    import torch

    ov = import_openvino()
    from openvino.frontend.pytorch.ts_decoder import TorchScriptPythonDecoder

    log.info("Compiling the network for this processor. Later runs start faster.")
    module, shape = network.build(), [1, *network.input_shape]
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), TemporaryDirectory() as folder:
        traced = torch.jit.trace(module, torch.zeros(shape), check_trace=False)
        # The front end is used directly, since convert_model reads this program's command line.
        frontend = ov.frontend.FrontEndManager().load_by_framework("pytorch")
        decoder = TorchScriptPythonDecoder(traced, example_input=torch.zeros(shape))
        graph = frontend.load(decoder)
        graph.set_partial_shape(graph.get_inputs()[0], ov.PartialShape(shape))
        graph.set_element_type(graph.get_inputs()[0], ov.Type.f32)
        model = frontend.convert(graph)
        ov.save_model(model, Path(folder, "model.xml"), compress_to_fp16=False)
        with zipfile.ZipFile(buffer, "w") as archive:
            for name in ("model.xml", "model.bin"):
                archive.write(Path(folder, name), name)
    return buffer.getvalue()
