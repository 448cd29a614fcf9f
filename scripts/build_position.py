"""Train the network that tells how a trunk lies. It needs no labels: each scan is turned and stretched at random."""

import numpy as np
import SimpleITK as sitk
import torch
from common import parser, real_scans, respaced
from safetensors.torch import save_file
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch.nn import functional
from tqdm import trange

from atlas import Body
from atlas.body import width_mm
from atlas.space import SPACING_MM, lps_image, resampled
from nnunet_fbp._support.memory import keep_freed_memory
from nnunet_fbp.predict.position.classifier import INPUT_SHAPE, OUTPUTS, TURNS, WEIGHTS, channels, windows
from nnunet_fbp.predict.position.network import position_network
from nnunet_fbp.scans.coarse import coarse_copy
from nnunet_fbp.simulation.phantom import make_phantom

BATCH = 32
SLICE_MM = 3.0
rng = np.random.default_rng(0)


def body_alone(scan: sitk.Image) -> np.ndarray:
    """Return a scan's HU with NaN outside the body, in slices thin enough to stay sharp when they are stretched."""
    coarse = coarse_copy(scan)
    mask = respaced(Body.of(coarse).mask, (SPACING_MM, SPACING_MM, SLICE_MM), sitk.sitkNearestNeighbor)
    factors = [max(1, int(SPACING_MM / mm + 1e-3)) for mm in coarse.GetSpacing()[:2]]
    hu = resampled(sitk.BinShrink(coarse, [*factors, 1]), mask, outside=np.nan)
    [box] = ndimage.find_objects(inside := sitk.GetArrayFromImage(mask))
    return np.pad(np.where(inside, hu, np.nan)[box], ((0, 0), (1, 1), (1, 1)), constant_values=np.nan)


def phantom(seed: int) -> np.ndarray:
    scan = sitk.GetImageFromArray(make_phantom((72, 96, 96), seed).hu)
    scan.SetSpacing((5.0, 5.0, 6.0))
    return body_alone(scan)


def drawn_head_or_limbs() -> np.ndarray:
    """There are few real limbs and no heads, so these are drawn: a skull with its brain, or bones in muscle and fat."""
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in (56, 56, 72)), indexing="ij", sparse=True)

    def field() -> np.ndarray:
        values = ndimage.gaussian_filter(rng.standard_normal((56, 56, 72)), (rng.uniform(2, 8), 2, 2))
        return values / values.std()

    if rng.random() < 0.4:
        radius = np.sqrt((z / rng.uniform(0.6, 1.1)) ** 2 + (y / 0.7) ** 2 + (x / rng.uniform(0.4, 0.5)) ** 2)
        skull = rng.uniform(0.8, 0.88)
        hu = np.select([radius < skull, radius < skull + 0.09, radius < 1], [35, rng.uniform(600, 1300), 0], np.nan)
        face = (z + 0.6 * y < rng.uniform(-0.6, -0.1)) & (radius < 0.95)
        hu = np.where(
            face, np.select([(f := field()) > 1.1, f > 0.3, f > -0.4, f > -1.2], [-950, 45, 600, -60], 50), hu
        )
    else:
        hu, size = np.full((56, 56, 72), np.nan), rng.uniform(0.5, 0.75) * (1 + rng.uniform(0, 0.25) * z)
        for centre in (0,) if rng.random() < 0.5 else (-0.48, 0.48):
            radius = np.hypot(y, (x - centre) * 1.3) / (size * (0.75 if centre else 1)) + 0.03 * field()
            muscle = (radius < rng.uniform(0.65, 0.92)) & (field() < 1.2)
            hu = np.where(radius < 1, np.where(muscle, 50, -100), hu)
            for _ in range(rng.integers(1, 3)):
                bone = np.hypot(y - rng.normal(0, 0.12), (x - centre - rng.normal(0, 0.08)) * 1.3)
                bone = bone / (rng.uniform(0.06, 0.12) * (1 + rng.uniform(0, 1.5) * z**4))
                hu = np.where((bone < 1) & (radius < 0.9), np.where(bone < 0.5, 50, rng.uniform(400, 1200)), hu)
    smooth = ndimage.gaussian_filter(np.nan_to_num(hu, nan=-500), 0.5) + 5 * field()
    return np.where(np.isnan(hu), np.nan, smooth).astype(np.float32).repeat(2, 0)


def example(hu: np.ndarray) -> tuple[np.ndarray, int, float]:
    """Return a window of some part of a body, the turn that rights it, and the log of its stretch."""
    stretch = rng.uniform(-1.4, 1.1) if rng.random() < 0.5 else 0.0
    step_mm = SLICE_MM * np.exp(stretch)
    length = min(len(hu), round(min(np.exp(rng.uniform(np.log(36), np.log(1200))), 420) / step_mm))
    start = int(np.clip(rng.integers(-6, len(hu) - length + 7), 0, len(hu) - length))
    # The slices' thickness must not give the stretch away.
    averaged = int(np.clip(round(rng.uniform(4, 11) / step_mm), 1, length))
    part = hu[start : start + length // averaged * averaged]
    part = part.reshape(-1, averaged, *hu.shape[1:]).mean(1)
    if rng.random() < 0.15:  # a small field of view
        y, x = (np.arange(n) - n / 2 + rng.normal(0, 2) for n in part.shape[1:])
        part[:, np.hypot(y[:, None], x) > rng.uniform(18, 28)] = np.nan
    mask = ~np.isnan(part)
    if mask.sum() < 200:
        return example(hu)
    image = lps_image(np.where(mask, part, np.float32(-1000)), (0, 0, 0))
    image.SetSpacing([SPACING_MM, SPACING_MM, averaged * step_mm] * np.exp(rng.normal(0, 0.05, 3)))
    angles = rng.normal(0, [4, 3, 20 if rng.random() < 0.3 else 5]).clip(-42, 42)
    image.SetDirection(Rotation.from_rotvec(angles, degrees=True).as_matrix().ravel())
    found = windows(image, mask, width_mm(mask) * np.exp(rng.normal(0, 0.08)))
    number, window = rng.integers(len(TURNS)), found[rng.integers(len(found))]
    enhancement, bone = (window - 40).clip(0, 160), (window - 200).clip(0)
    contrast = window + enhancement * rng.uniform(-0.7, 0.6) + bone * rng.uniform(-0.3, 0.5)
    noise = rng.normal(0, 10) + rng.standard_normal(window.shape, np.float32) * rng.uniform(0, 10)
    swap, *flips = TURNS[number]
    window = np.flip(contrast + noise * (window > -990), tuple(np.flatnonzero(flips)))
    return channels(window.swapaxes(1, 2) if swap else window), number, stretch


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--steps", type=int, default=7000)
    args = arguments.parse_args()
    keep_freed_memory()
    torch.manual_seed(0)
    trunks, limbs = real_scans(args.data, held_out=False)
    # Each pool has its share of the examples, and says whether it holds trunks.
    pools = [
        (0.40, 1, [body_alone(sitk.ReadImage(path)) for path in trunks if "torso" in path.parent.name]),
        (0.40, 1, [body_alone(sitk.ReadImage(path)) for path in trunks if "torso" not in path.parent.name]),
        (0.05, 1, list(map(phantom, range(100, 110)))),
        (0.06, 0, [body_alone(sitk.ReadImage(path)) for path in limbs]),
        (0.09, 0, [drawn_head_or_limbs() for _ in range(150)]),
    ]
    network = position_network(INPUT_SHAPE[0], OUTPUTS).to(memory_format=torch.channels_last_3d)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=args.steps, pct_start=0.1)
    for _ in (bar := trange(args.steps, mininterval=20)):
        chosen = [pools[i] for i in rng.choice(len(pools), BATCH, p=[pool[0] for pool in pools])]
        examples = zip(*(example(bodies[rng.integers(len(bodies))]) for *_, bodies in chosen), strict=True)
        inputs, turns, stretches = (torch.tensor(np.array(column)) for column in examples)
        is_trunk = torch.tensor([float(pool[1]) for pool in chosen])
        outputs = network(inputs.contiguous(memory_format=torch.channels_last_3d))
        logits = outputs[:, : len(TURNS)]
        # What is no trunk must favour no turn.
        turning = torch.where(
            is_trunk > 0, functional.cross_entropy(logits, turns, reduction="none"), 0.05 * logits.var(1)
        )
        stretching = is_trunk * functional.smooth_l1_loss(outputs[:, -1], stretches.float(), reduction="none", beta=0.1)
        losses = (
            turning.mean(),
            2 * stretching.mean(),
            functional.binary_cross_entropy_with_logits(outputs[:, -2], is_trunk),
        )
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
        schedule.step()
        bar.set_postfix_str(" ".join(f"{loss.item():.3f}" for loss in losses), refresh=False)
    save_file({name: values.contiguous() for name, values in network.state_dict().items()}, WEIGHTS)


if __name__ == "__main__":
    main()
