"""Opening a checkpoint and building its network, without running any code that the model names."""

import inspect
import logging
import pickle
import pydoc
import threading
import zipfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from nnunet_fbp._support.cache import cached
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json, replacing
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.model.trainers import installed_trainers

log = logging.getLogger(__name__)

VNET = "nnunet_fbp.vnet.VNet"
_TRUSTED_PACKAGES = ("torch.nn.", "dynamic_network_architectures.")
_loading = threading.Lock()  # torch keeps one list of safe globals for all threads.
_PLAIN_TRAINERS = ("nnUNetTrainer", "FBPTrainer")


def _harmless_globals() -> list[Any]:
    """Return what nnU-Net's checkpoints hold besides tensors: NumPy's numbers, under old and new names."""
    multiarray = import_module("numpy._core.multiarray")
    builders = [
        (getattr(multiarray, name), f"numpy.{core}.multiarray.{name}")
        for name in ("scalar", "_reconstruct")
        for core in ("core", "_core")
    ]
    return [*builders, np.dtype, np.ndarray, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}]


def read_checkpoint(path: Path) -> Json:
    """Return a checkpoint's content, if that is only data."""
    files = _safetensors_files(path)
    try:
        with _loading, torch.serialization.safe_globals(_harmless_globals()):
            content: Json = (
                files.load_checkpoint_file(str(path)) if files else torch.load(path, "cpu", weights_only=True)
            )
    except pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, OSError, ValueError:
        if zipfile.is_zipfile(path):
            raise FBPError(
                f"{path} holds more than weights and numbers. Loading it could run code, so it is refused."
            ) from None
        raise FBPError(f"{path} is truncated, damaged or no checkpoint.") from None
    if not isinstance(content, dict) or not {"network_weights", "init_args", "trainer_name"} <= content.keys():
        raise FBPError(f"{path} is not a checkpoint of nnU-Net v2.")
    return content


def write_checkpoint(content: Json, path: Path) -> None:
    """Write a checkpoint whole, in the format of its ending."""
    with replacing(path) as partial:
        if files := _safetensors_files(path):
            files.save_checkpoint_file(content, str(partial))
        else:
            torch.save(content, partial)


def _safetensors_files(path: Path) -> Any:
    """Return nnU-Net's module for a checkpoint in safetensors, or None for a pickled one."""
    if path.suffix != ".safetensors":
        return None
    if find_spec("nnunetv2.utilities.checkpoints") is None:
        raise FBPError(f"{path} comes from nnU-Net 2.9 or later. Upgrade with: pip install --upgrade nnunetv2")
    return import_module("nnunetv2.utilities.checkpoints")


def as_attachment(content: bytes) -> torch.Tensor:
    """Return a file's content in a form that a checkpoint can carry and a safe load accepts."""
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def build_network(checkpoint: Json, configuration: Configuration, plans: Json, dataset: Json) -> torch.nn.Module:
    """Return the checkpoint's network, ready to predict."""
    architecture, trainer_name = configuration.architecture, checkpoint["trainer_name"]
    network_class = _module_class(architecture["network_class_name"])
    kwargs = dict(architecture["arch_kwargs"])
    kwargs |= {key: _module_class(kwargs[key]) for key in architecture["_kw_requires_import"] if kwargs[key]}
    counts = configuration.input_count, len(configuration.labels.names)
    network: torch.nn.Module
    if trainer := _installed_trainer(trainer_name) if _may_define_network(trainer_name) else None:
        from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

        manager = PlansManager(plans)
        chosen = manager.get_configuration(checkpoint["init_args"]["configuration"])
        chosen.configuration["architecture"] = architecture
        network = _trainers_network(trainer, manager, chosen, counts, dataset)
    else:
        network = network_class(input_channels=counts[0], num_classes=counts[1], **kwargs | {"deep_supervision": False})
    try:
        network.load_state_dict(checkpoint["network_weights"])
    except RuntimeError:
        raise FBPError(
            f"The weights do not fit the network of the plans. "
            f"If the trainer {trainer_name} defines its own, install that trainer."
        ) from None
    return network.eval()


def _trainers_network(trainer: Any, plans: Any, chosen: Any, counts: tuple[int, int], dataset: Json) -> Any:
    """Call a trainer's builder, which has had three signatures in nnU-Net v2."""
    names = inspect.signature(build := trainer.build_network_architecture).parameters
    if "dataset_json" in names:  # until 2.2
        return build(plans, dataset, chosen, counts[0], enable_deep_supervision=False)
    if "plans_manager" in names:
        return build(plans, chosen, *counts, enable_deep_supervision=False)
    described = chosen.network_arch_class_name, chosen.network_arch_init_kwargs
    return build(*described, chosen.network_arch_init_kwargs_req_import, *counts, enable_deep_supervision=False)


def _module_class(name: str) -> type[torch.nn.Module]:
    name = name.replace(".architectures.residual_unet.ResidualEncoderUNet", ".architectures.unet.ResidualEncoderUNet")
    is_trusted = name == VNET or name.startswith(_TRUSTED_PACKAGES)
    found = pydoc.locate(name) if is_trusted and "._" not in name else None
    if not (isinstance(found, type) and issubclass(found, torch.nn.Module)):
        raise FBPError(
            f"The plans name {name}, which is not a layer or network of torch or nnU-Net, so it is not imported."
        )
    return found


def _may_define_network(name: str) -> bool:
    """Tell whether a trainer must be asked for its network. Looking one up takes seconds, so the answer is kept."""

    def look() -> bytes:
        builders = [own and own.build_network_architecture for own in map(_installed_trainer, (name, "nnUNetTrainer"))]
        return bytes([builders[0] not in (None, builders[1])])

    return name not in _PLAIN_TRAINERS and any(cached(["trainer", name, installed_trainers()], look))


def _installed_trainer(name: str) -> Any:
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

    try:
        return recursive_find_trainer_class_by_name(name)
    except RuntimeError, AssertionError, TypeError:
        log.warning("The trainer %s is not installed. Trying the network of the plans.", name)
        return None
