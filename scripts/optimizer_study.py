"""Muon against nnU-Net's SGD on the starter's network and scans: equal steps, and several learning rates each."""

from argparse import Namespace

from build_starter import copies, tuning_dice, tuning_set
from common import parser, table
from training import trained

RATES = {"muon": (0.002, 0.006, 0.018), "sgd": (0.01, 0.03, 0.1)}


def scores(args: Namespace, optimizer: str, rate: float, steps: int) -> list[float]:
    schedule = {"optimizer": optimizer, "learning_rate": rate, "epochs": 20, "steps_per_epoch": steps // 20}
    model = trained(tuning_set(args, 3), f"{optimizer}_{rate:g}_{steps}", schedule, copies=copies)
    return tuning_dice(args.data, model)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--steps", type=int, nargs="+", default=[200, 1200])
    args = arguments.parse_args()
    runs = [(optimizer, rate, steps) for steps in args.steps for optimizer in RATES for rate in RATES[optimizer]]
    table(["Optimiser", "Rate", "Steps", "example", "Torsos"], [[*run, *scores(args, *run)] for run in runs])
