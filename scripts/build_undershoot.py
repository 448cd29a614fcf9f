"""Train the network that restores clipped pixels, on soft scans that are sharpened and then clipped.

It sees none of the three pairs, on which kernel_study.py scores it.
"""

import numpy as np
import SimpleITK as sitk
import torch
from common import parser
from scipy import fft, ndimage

from nnunet_fbp.kernel.stack import padding
from nnunet_fbp.kernel.undershoot.restoring import UNIT_HU, WEIGHTS, seen_around

SOFT = "FC17", "B31f", "SOFT", "st_STANDARD", "vct_STANDARD", "B20s", "B30f", "B40s"
SLICES, PIXELS, STEPS = 1200, 1000, 30_000
rng = np.random.default_rng(0)


def examples(scan: sitk.Image) -> tuple[np.ndarray, np.ndarray]:
    """Return inputs and true depths from one slice under a random kernel, dose and floor."""
    plane, pixel_mm = sitk.GetArrayViewFromImage(scan)[rng.integers(scan.GetDepth())], scan.GetSpacing()[0]
    plane = np.rot90(plane[:, :: rng.choice([-1, 1])], rng.integers(4))
    inside = ndimage.minimum_filter(~padding(plane), 15)
    f = np.hypot(fft.fftfreq(plane.shape[0], pixel_mm)[:, None], fft.rfftfreq(plane.shape[1], pixel_mm))
    sigma_mm, tail, cutoff = rng.uniform(0.2, 1.4), rng.uniform(0.3, 1.3), rng.uniform(0.55, 0.9)
    boost = (1 + tail * 2 * (np.pi * sigma_mm * f) ** 2) ** (1 / tail)
    boost = 1 / (1 / boost + (f / cutoff) ** 6 / 4 + 0.05 * (1 - 1 / boost))
    noise = fft.irfft2(fft.rfft2(rng.standard_normal(plane.shape)) * np.sqrt(f) * np.exp(-5 * f**2))
    soft = plane.clip(-1024) + rng.exponential(4) * noise / noise.std()
    sharp, floor = fft.irfft2(fft.rfft2(soft) * boost).astype(np.float32), rng.choice([-1024.0, -1024.0, -1000.0])
    y, x = np.nonzero((sharp <= floor) & inside & (ndimage.maximum_filter(soft, 25) > -500))
    y, x = (side[chosen] for chosen in [rng.permutation(len(y))[:PIXELS]] for side in (y, x))
    return seen_around(sharp.clip(floor), y, x, floor, pixel_mm), (floor - sharp[y, x]) / np.float32(UNIT_HU)


def main() -> None:
    data = parser(__doc__).parse_args().data
    paths = [path for path in sorted(data.glob("scanners/*")) if path.name.split(".")[0].endswith(SOFT)]
    scans = [sitk.ReadImage(path) for path in [*paths, *[*data.glob("thin/*.nii.gz")] * 3]]
    found = [examples(scans[number % len(scans)]) for number in range(SLICES)]
    inputs, depths = (torch.from_numpy(np.concatenate(part)).float() for part in zip(*found, strict=True))
    torch.manual_seed(0)
    layers = [torch.nn.Linear(*sizes) for sizes in ((inputs.shape[1], 48), (48, 24), (24, 1))]
    network = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2])
    optimiser = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=STEPS)
    for batch in torch.randint(len(depths), (STEPS, 512)):
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(network(inputs[batch])[:, 0], depths[batch]).backward()
        optimiser.step()
        schedule.step()
    before, after = (UNIT_HU * e.square().mean().sqrt().item() for e in (depths, network(inputs)[:, 0] - depths))
    print(f"RMS error of the clipped pixels that it trained on: {before:.0f} HU before, {after:.0f} HU after")
    np.savez(WEIGHTS, *(torch.vstack([layer.weight.T, layer.bias]).detach().numpy() for layer in layers))


if __name__ == "__main__":
    main()
