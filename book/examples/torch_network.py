"""Train a small network to be a CT slice, through the projector and the likelihood of counts."""

# region book:example
import numpy as np
import torch

import xraygrad as xg
import xraygrad.torch as xt

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
SIZE, N0 = 32, 1e4
geometry = xg.ParallelBeam(np.linspace(0, np.pi, 24, endpoint=False), SIZE)
axis = torch.linspace(-1, 1, SIZE, device=device)
points = torch.cartesian_prod(axis, axis)

truth = 0.05 * torch.exp(-6 * (points - 0.15).square().sum(1)).view(1, SIZE, SIZE)
counts = torch.poisson(xt.transmit(xt.project(truth, geometry), N0).counts)

nn = torch.nn
layers = nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 1), nn.Softplus()
network = nn.Sequential(*layers).to(device)  # from a position to its attenuation
optimiser = torch.optim.Adam(network.parameters(), 0.02)
for _ in range(300):
    optimiser.zero_grad()
    volume = 0.05 * network(points).view(1, SIZE, SIZE)
    loss = xt.transmission_nll(xt.project(volume, geometry), counts, N0, reduction="mean")
    loss.backward()
    optimiser.step()

error = ((volume - truth).norm() / truth.norm()).item()
print(f"{error:.1%} from the truth, at {2 * loss.item():.2f} deviance per ray")
# endregion book:example
assert error < 0.1
