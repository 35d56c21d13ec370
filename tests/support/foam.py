"""A foam: an endless cylinder with round voids, whose line integrals are found in closed form.

Lengths are in voxels, and a cone's detector stands at the axis.
"""

import numpy as np
import warp as wp

from xraygrad import ct

wp.set_module_options({"enable_backward": False})

#: The width of a detector pixel in the files, in millimetres.
PITCH = 0.1
#: The mean count in the open beam.
PHOTONS = 5000.0


@wp.func
def _ray(turn: wp.vec2, convergence: float, across: float, up: float):
    """The point at which a ray meets the detector, and its direction."""
    point = wp.vec3(turn[0] * across, turn[1] * across, up)
    return point, wp.normalize(wp.vec3(-turn[1], turn[0], 0.0) + point * convergence)


@wp.kernel
def _cylinder(turns: wp.array[wp.vec2], convergence: float, radius: float, out: wp.array3d[float]):
    view, row, column = wp.tid()
    total = 0.0
    for k in range(4):
        across = float(column) - float(out.shape[2]) / 2.0 + (float(k) + 0.5) / 4.0
        up = float(row) - float(out.shape[1] - 1) / 2.0
        point, way = _ray(turns[view], convergence, across, up)
        level = wp.length(wp.vec2(way[0], way[1]))
        miss = (point[0] * way[1] - point[1] * way[0]) / level
        total += 2.0 * wp.sqrt(wp.max(radius * radius - miss * miss, 0.0)) / level
    out[view, row, column] = total / 4.0


@wp.kernel
def _voids(
    turns: wp.array[wp.vec2], convergence: float, voids: wp.array[wp.vec4], out: wp.array3d[int]
):
    """Add up chords in 1/1024ths of a voxel: the order of integer sums does not matter."""
    view, k = wp.tid()
    turn, middle, radius = turns[view], wp.vec3(voids[k][0], voids[k][1], voids[k][2]), voids[k][3]
    scale = 1.0 / (1.0 + convergence * (turn[0] * middle[1] - turn[1] * middle[0]))
    half_height, half_width = float(out.shape[1] - 1) / 2.0, float(out.shape[2] - 1) / 2.0
    v = int(scale * middle[2] + half_height)
    u = int(scale * (turn[0] * middle[0] + turn[1] * middle[1]) + half_width)
    reach = int(1.1 * scale * radius) + 2
    for row in range(wp.max(v - reach, 0), wp.min(v + reach + 1, out.shape[1])):
        for column in range(wp.max(u - reach, 0), wp.min(u + reach + 1, out.shape[2])):
            total = 0.0
            for corner in range(4):
                across = float(column) - half_width + float(corner % 2) / 2.0 - 0.25
                up = float(row) - half_height + float(corner // 2) / 2.0 - 0.25
                point, way = _ray(turn, convergence, across, up)
                miss = wp.length_sq(wp.cross(middle - point, way))
                total += 2.0 * wp.sqrt(wp.max(radius * radius - miss, 0.0))
            wp.atomic_add(out, view, row, column, int(total * 256.0 + 0.5))


@wp.kernel
def _count(
    solid: wp.array3d[float],
    hollow: wp.array3d[int],
    mu: float,
    beam: wp.array3d[float],
    seed: int,
    counts: wp.array3d[wp.uint16],
):
    view, row, column = wp.tid()
    state = wp.rand_init(seed, (view * solid.shape[1] + row) * solid.shape[2] + column)
    path = solid[view, row, column] - float(hollow[view, row, column]) / 1024.0
    rate = beam[view, row, column] * wp.exp(-mu * path)
    counts[view, row, column] = wp.uint16(wp.poisson(state, rate))


class Foam:
    """``size`` columns and ``rows`` rows. ``degrees`` is a cone's full angle over the columns."""

    def __init__(self, size, rows, degrees=0.0):
        # This radius leaves the sixteenth of the detector in which the beam's drift is measured.
        self.size, self.rows, self.radius, self.mu = size, rows, 0.42 * size, 3.0 / size
        self.convergence = np.tan(np.radians(degrees) / 2) / (size / 2)
        # Each cell of a lattice holds one void, so that no two overlap.
        cell, rng = max(size / 24, 10), np.random.default_rng(0)
        sides = (size / 2, size / 2, 0.75 * rows + cell)
        middles = np.stack(np.meshgrid(*(np.arange(-s, s, cell) for s in sides)), -1).reshape(-1, 3)
        radii = cell * rng.uniform(0.1, 0.48, (len(middles), 1))
        middles = middles + (cell / 2 - radii) * rng.uniform(-1, 1, middles.shape)
        inside = np.hypot(middles[:, 0], middles[:, 1]) + radii[:, 0] < self.radius
        self.voids = np.hstack([middles, radii])[inside]

    def angles(self, views):
        return np.linspace(0, 2 * np.pi if self.convergence else np.pi, views, endpoint=False)

    def line_integrals(self, angles):
        turns = wp.array(np.stack([np.cos(angles), np.sin(angles)], axis=1), dtype=wp.vec2)
        solid = wp.empty((len(angles), self.rows, self.size), dtype=float)
        voids, hollow = wp.array(self.voids, dtype=wp.vec4), wp.zeros(solid.shape, dtype=int)
        wp.launch(_cylinder, solid.shape, [turns, self.convergence, self.radius, solid])
        wp.launch(_voids, (len(angles), len(voids)), [turns, self.convergence, voids, hollow])
        return solid, hollow

    def slice(self, row):
        """The attenuation that is level with a detector row."""
        x = np.arange(self.size) - (self.size - 1) / 2
        image = np.clip(self.radius + 0.5 - np.hypot(x, x[:, None]), 0, 1)
        heights = row - (self.rows - 1) / 2 - self.voids[:, 2]
        cut = np.abs(heights) < self.voids[:, 3] + 1
        for (x0, y0, _, radius), z in zip(self.voids[cut], heights[cut], strict=True):
            down, across = (np.flatnonzero(np.abs(x - at) < radius + 1) for at in (-y0, x0))
            distance = np.sqrt((x[down, None] + y0) ** 2 + (x[across] - x0) ** 2 + z**2)
            image[np.ix_(down, across)] *= np.clip(distance + 0.5 - radius, 0, 1)
        return (self.mu * image).astype(np.float32)

    def volume(self):
        return np.stack([self.slice(row) for row in range(self.rows)])

    @property
    def optics(self):
        """The keywords of ``ct.Scan`` that describe the beam."""
        if not self.convergence:
            return {}
        return {"pixel_size": 1.0, "cone": ct.Cone(1 / self.convergence, 1 / self.convergence)}

    def counts(self, angles, beam, seed=0):
        """Poisson counts as uint16. ``beam`` is the photons in air, for each view and pixel."""
        solid, hollow = self.line_integrals(angles)
        counts = wp.empty(solid.shape, dtype=wp.uint16)
        beam = wp.array(np.broadcast_to(np.float32(beam), solid.shape))
        wp.launch(_count, solid.shape, [solid, hollow, self.mu, beam, seed, counts])
        return counts.numpy()

    def scan(self, views):
        angles, flat = self.angles(views), np.full((self.rows, self.size), PHOTONS)
        return ct.Scan(self.counts(angles, PHOTONS), angles, flat, **self.optics)

    def write(self, path, views, **storage):
        """Write a Data Exchange file, with 2% errors in the pixels' gains and a drift of ±5%."""
        import h5py

        angles, frame = self.angles(views), (self.rows, self.size)
        beam = PHOTONS * np.random.default_rng(0).normal(1, 0.02, frame).astype(np.float32)
        drift = np.linspace(1.05, 0.95, views, dtype=np.float32)[:, None, None]
        lengths = {"detector/pixel_size": PITCH}
        if self.convergence:
            half_way = PITCH / self.convergence / 2
            lengths |= {"source/distance": half_way, "detector/distance": half_way}
        with h5py.File(path, "w") as file:
            file["exchange/theta"] = np.degrees(angles)
            file["exchange/data_white"] = np.full(frame, PHOTONS)
            for name, length in lengths.items():
                file[f"measurement/instrument/{name}"] = length
                file[f"measurement/instrument/{name}"].attrs["units"] = "mm"
            data = file.create_dataset("exchange/data", (views, *frame), "u2", **storage)
            for first in range(0, views, 64):
                some = slice(first, first + 64)
                data[some] = self.counts(angles[some], drift[some] * beam, seed=first)
        return path
