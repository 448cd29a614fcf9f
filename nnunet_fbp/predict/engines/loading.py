"""What runs a network: OpenVINO on CPUs, and torch on GPUs or for what will not convert."""

import ctypes
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import prod

import numpy as np

from nnunet_fbp._support.cores import cpu_count
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.floats import Floats, Stored
from nnunet_fbp.predict.engines.conversion import Head, Network, converted, import_openvino

log = logging.getLogger(__name__)

# Cores work best on a tile each, but each tile in flight takes about 400 bytes a voxel.
_VOXELS_IN_FLIGHT = 2**21
_GPU_FEEDERS = 4  # threads that weigh and store results, so that the GPU need not wait
_WITHOUT_BF16 = "SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI"
_first_call = threading.Lock()


@dataclass(frozen=True)
class Engine:
    """Runs one input. `workers` threads may call `run`; each result holds until that thread's next call.

    If there is a `head`, the result is the features that it takes, which may be in bfloat16.
    """

    name: str
    run: Callable[[Floats], Stored]
    workers: int = 1
    release: Callable[[], None] = lambda: None
    head: Head | None = None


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


def load_engine(network: Network, device: str, *, full_precision: bool = False, one_at_a_time: bool = False) -> Engine:
    """Return the fastest engine for a device. With `full_precision` it computes as nnU-Net does."""
    if device == "cpu":
        try:
            return _openvino_engine(network, full_precision, 1 if one_at_a_time else cpu_count())
        except FBPError:
            raise
        except Exception as error:  # OpenVINO's failures share no class.
            log.warning("OpenVINO cannot run this network, so torch will, more slowly (%s).", str(error)[:200])
    return torch_engine(network, device, full_precision=full_precision)


def torch_engine(network: Network, device_name: str, *, full_precision: bool = False) -> Engine:
    """Return an engine that runs channels-last, in half precision where the device has it."""
    import torch

    from nnunet_fbp._support.hardware import has_bf16

    device = torch.device(device_name)
    layout = torch.channels_last_3d if len(network.input_shape) == 4 else torch.channels_last
    module, head = network.parts()
    module = module.to(device, memory_format=layout)  # type: ignore[call-overload]
    precision = torch.bfloat16 if device.type == "cpu" and has_bf16(device) and not full_precision else torch.float32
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

    # cuDNN tunes itself anew for each thread, so one runs the network while others weigh its results.
    runner, workers = ThreadPoolExecutor(1), 1 if device.type == "cpu" else _GPU_FEEDERS
    name = f"torch {device.type} {str(precision).removeprefix('torch.')}"
    return Engine(name, lambda tile: runner.submit(run, tile).result(), workers, head=head)


def _openvino_engine(network: Network, full_precision: bool, most_workers: int) -> Engine:
    ov = import_openvino()
    graph, weights, head = converted(network)
    core = ov.Core()
    model = core.read_model(graph, weights)
    # OpenVINO lists bfloat16 even where oneDNN, which would compute it, has been told not to.
    is_limited = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _WITHOUT_BF16
    has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") and not is_limited
    precision = "bf16" if has_bf16 and not full_precision else "f32"
    if head:  # Features come as they were computed. Turning them channels-first takes a fifth of the network's time.
        steps = ov.preprocess.PrePostProcessor(model)
        steps.output().postprocess().convert_layout([0, *range(2, len(network.input_shape) + 1), 1])
        steps.output().tensor().set_element_type(getattr(ov.Type, precision))
        model = steps.build()
    workers = max(1, min(most_workers, _VOXELS_IN_FLIGHT // prod(network.input_shape[1:])))
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": cpu_count(),
        "NUM_STREAMS": str(workers),
        "ENABLE_CPU_PINNING": False,  # Other parts of a run may share this computer.
    }
    compiled = core.compile_model(model, "CPU", settings)
    requests, has_run = threading.local(), threading.Event()

    def run(tile: Floats) -> Stored:
        # OpenVINO's bindings set themselves up in the first call, and can deadlock if two threads make it together.
        with _first_call:
            if not has_run.is_set():
                output = infer(tile)
                has_run.set()
                return output
        return infer(tile)

    def infer(tile: Floats) -> Stored:
        if not hasattr(requests, "own"):
            requests.own = compiled.create_infer_request()
        output: Stored = requests.own.infer(tile[None], share_inputs=True, share_outputs=True)[0][0]
        return np.moveaxis(output.view(np.uint16 if precision == "bf16" else np.float32), -1, 0) if head else output

    return Engine(f"openvino {precision}", run, workers, compiled.release_memory, head)
