"""Train an unrolled network on nine fan-beam views of foams, and draw unrolled_network.png."""

import numpy as np
import torch
import warp as wp
from matplotlib.figure import Figure
from torch import nn

import xraygrad as xg
import xraygrad.torch as xt

device = wp.device_to_torch(wp.get_device())
torch.manual_seed(0)


def scan_foams(count):
    """Discs with ten random pores each, (count, 1, 32, 32), and their noisy sinograms."""
    axis = torch.linspace(-16, 16, 32)
    points = torch.complex(*torch.meshgrid(axis, axis, indexing="ij"))
    area, turn, size = torch.rand(3, count, 10, 1, 1)
    centres = torch.polar(11 * area.sqrt(), 2 * torch.pi * turn)
    to_pores = ((points - centres).abs() - 1.3 * (1 + size)).amin(1, keepdim=True)
    foams = (0.5 + torch.minimum(to_pores, 14.5 - points.abs())).clamp(0, 1).to(device)
    sinograms = project(foams)
    return foams, sinograms + 0.3 * torch.randn(sinograms.shape).to(device)


# region book:example
angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
fan = xg.ConeBeam(angles, 1, 48, source_to_axis=64, source_to_detector=128, pixel_size=2)
ramp = 0.1 * (torch.fft.rfftfreq(96, device=device) + 0.02)  # scaled so that a step is stable


def project(images):  # from (batch, channel, y, x) to (batch, channel, view, column)
    return xt.project(images.unsqueeze(-3), fan).squeeze(-2)


def backproject(sinograms):
    return xt.backproject(sinograms.unsqueeze(-2), fan, shape=(1, 32, 32)).squeeze(-3)


blocks = nn.ModuleList(
    nn.Sequential(nn.Conv2d(2, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, 1, 3, padding=1))
    for _ in range(8)
).to(device)


def network(sinograms):
    images = sinograms.new_zeros(len(sinograms), 1, 32, 32)
    for block in blocks:
        spectrum = torch.fft.rfft(sinograms - project(images), 96)
        step = backproject(torch.fft.irfft(ramp * spectrum)[..., :48])
        images = images + step
        images = images + 0.3 * block(torch.cat([images, step], dim=1))
    return images


optimiser = torch.optim.Adam(blocks.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=0.01, total_steps=250)
for _ in range(schedule.total_steps):
    foams, sinograms = scan_foams(4)
    optimiser.zero_grad()
    nn.functional.mse_loss(network(sinograms), foams).log().backward()
    optimiser.step()
    schedule.step()
# endregion book:example

unseen, sinograms = scan_foams(16)


def fit(weight, smoothing=0.03):
    """Least squares with total variation, within [0, 1], by accelerated projected gradients."""
    curvature = backproject(project(torch.ones_like(unseen))).max() + 8 * weight / smoothing
    slope = torch.func.grad(lambda images: xt.total_variation(images, smoothing=smoothing))
    images = ahead = torch.zeros_like(unseen)
    for k in range(150):
        gradient = backproject(project(ahead) - sinograms) + weight * slope(ahead)
        images, last = (ahead - gradient / curvature).clamp(0, 1), images
        ahead = images + k / (k + 3) * (images - last)
    return images


def error(images):
    return ((images - unseen).norm() / unseen.norm()).item()


learned = network(sinograms).detach()
weaker, regular, stronger = (fit(weight) for weight in (0.06, 0.12, 0.24))
print(f"the error is {error(regular):.1%} by total variation, and {error(learned):.1%} learned")
assert error(regular) < min(error(weaker), error(stronger))  # the baseline has its best weight
assert error(learned) < 0.9 * error(regular)

rows = {"Truth": unseen, "Total variation": regular, "Network": learned}
figure = Figure(figsize=(9, 4.6), layout="constrained")
for row, (name, images) in zip(figure.subplots(3, 6), rows.items(), strict=True):
    for axes, image in zip(row, images[:6, 0].cpu().numpy(), strict=True):
        axes.imshow(image, "gray", vmin=0, vmax=1)
        axes.set(xticks=[], yticks=[])
    row[0].set_ylabel(name)
figure.savefig("unrolled_network.png", dpi=80)
