"""A network compiled by OpenVINO for this processor."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np

from nnunet_fbp._support.cores import cpu_count
from nnunet_fbp._support.floats import Floats, Stored
from nnunet_fbp.predict.engines.conversion import Head, Network, converted, import_openvino

# Cores work best on a tile each, but each tile in flight takes about 400 bytes a voxel.
_VOXELS_IN_FLIGHT = 2**21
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


def load_engine(network: Network, *, full_precision: bool = False, one_at_a_time: bool = False) -> Engine:
    """Compile a network. With `full_precision` it computes in float32, as nnU-Net does on a CPU."""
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
    workers = max(1, min(1 if one_at_a_time else cpu_count(), _VOXELS_IN_FLIGHT // prod(network.input_shape[1:])))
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
