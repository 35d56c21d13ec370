"""Fit volumes to a curved detector's scan and to a laminography scan, into any_rays.png."""

import numpy as np
import warp as wp
from matplotlib.figure import Figure

import xraygrad as xg

# region book:curved
turn = np.linspace(0, 2 * np.pi, 90, endpoint=False)[:, None, None]  # (views, 1, 1)
fan = np.radians(np.linspace(-30, 30, 96))  # equal angles between the columns
directions = np.stack([np.sin(fan - turn), np.cos(fan - turn), 0 * (fan - turn)], axis=-1)
sources = 70 * np.stack([np.sin(turn), -np.cos(turn), 0 * turn], axis=-1)
curved = xg.Rays(np.broadcast_to(sources, directions.shape), directions)
# endregion book:curved

# region book:laminography
lean, angles = np.radians(40), np.linspace(0, 2 * np.pi, 30, endpoint=False)
level = xg.ParallelBeam(angles, columns=40).to_rays(slices=32)
up = np.array([0, 0, 1])
heights = level.origins[..., 2:]
origins = level.origins + heights * ((np.cos(lean) - 1) * up - np.sin(lean) * level.directions)
laminography = xg.Rays(origins, np.cos(lean) * level.directions + np.sin(lean) * up)
# endregion book:laminography


def fit(truth, rays):
    measured, volume = xg.project(wp.array(truth), rays), wp.zeros(truth.shape, requires_grad=True)

    def misfit():
        return xg.mse(xg.project(volume, rays), measured)

    xg.minimize(misfit, volume, lower=0.0, max_iterations=30)
    return volume.numpy()


head = xg.ct.simulate_scan(64, views=1, rows=1)[1]
board = np.zeros((7, 32, 32), np.float32)  # two layers of tracks that cross
board[1, 4:28:5, 3:29] = board[5, 3:29, 4:28:5] = 1
fitted_head, fitted_board = fit(head, curved), fit(board, laminography)
errors = [
    np.linalg.norm(a - b) / np.linalg.norm(b)
    for a, b in ((fitted_head, head), (fitted_board, board))
]
print("the error is {:.1%} with the curved detector, and {:.1%} in laminography".format(*errors))
assert max(errors) < 0.1

images = {
    "Curved detector: the fit": fitted_head[0],
    "Laminography: one view": xg.project(wp.array(board), laminography).numpy()[2],
    "The fit's lower layer": fitted_board[1],
    "Its upper layer": fitted_board[5],
}
figure = Figure(figsize=(12, 3.2), layout="constrained")
for axes, (name, image) in zip(figure.subplots(1, 4), images.items(), strict=True):
    axes.imshow(image, "gray")
    axes.set(title=name, xticks=[], yticks=[])
figure.savefig("any_rays.png", dpi=80)
