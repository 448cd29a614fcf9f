"""nnU-Net's predictor at its best on a CPU: torch resampling, no mirroring, and OpenVINO, in bfloat16 where it can."""

import argparse
from functools import partial
from pathlib import Path

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_fbp.model.folder import Model
from nnunet_fbp.predict.engines.conversion import Network
from nnunet_fbp.predict.engines.loading import load_engine


class Compiled(torch.nn.Module):
    """The engine and its cache are the plugin's, with all cores on each tile, as nnU-Net feeds one at a time."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        fold, configuration = model.folds[0], model.configuration
        network = Network(
            partial(model.network, fold),
            (configuration.input_count, *configuration.patch_size),
            fold.digest,
            as_is=True,
        )
        self.engine = load_engine(network, one_at_a_time=True)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.engine.run(batch[0].numpy()))[None]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "scans"):
        arguments.add_argument(name)
    arguments.add_argument("step_size", type=float)
    arguments.add_argument("-o", dest="output")
    args = arguments.parse_args()
    predictor = nnUNetPredictor(args.step_size, use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(args.model, [0])
    for kind in ("data", "seg", "probabilities"):
        predictor.configuration_manager.configuration |= {
            f"resampling_fn_{kind}": "resample_torch_fornnunet",
            f"resampling_fn_{kind}_kwargs": {"is_seg": kind == "seg", "force_separate_z": False},
        }
    predictor.network, predictor.list_of_parameters = Compiled(Model.open(args.model, [0])), [{}]
    Path(args.output).mkdir(parents=True, exist_ok=True)
    predictor.predict_from_files_sequential(args.scans, args.output)


if __name__ == "__main__":
    main()
