"""Specimens of rods and balls, whose line integrals are found in closed form.

Lengths are in pixels at the axis. A part is (attenuation added, x, y, radius), and a ball also has
its height z, which grows with the detector's row.
"""

from typing import NamedTuple

import numpy as np

from xraygrad import ct


def half_turn(views):
    return np.linspace(0, np.pi, views, endpoint=False)


def whole_turn(views):
    return 2 * half_turn(views)


class Specimen(NamedTuple):
    columns: int
    parts: list

    @classmethod
    def random(cls, columns, seed, discs=5):
        """A body whose middle transmits about a quarter, with denser and lighter rods in it."""
        rng, mu = np.random.default_rng(seed), 1.8 / columns
        parts = [(mu, *rng.uniform(-0.02, 0.02, 2) * columns, 0.38 * columns)]
        while len(parts) <= discs:
            x, y, radius = columns * rng.uniform((-0.3, -0.3, 0.03), (0.3, 0.3, 0.09))
            apart = all(np.hypot(x - a, y - b) > radius + r for _, a, b, r in parts[1:])
            if apart and np.hypot(x, y) + radius < 0.34 * columns:
                parts.append((mu * rng.choice([-0.6, 0.5, 1.0, 1.5]), x, y, radius))
        return cls(columns, parts)

    @property
    def mu(self):
        """The body's attenuation."""
        return self.parts[0][0]

    def plus(self, *parts):
        return self._replace(parts=[*self.parts, *parts])

    def line_integrals(self, angles, rows=1, center=None, tilt=0.0, distance=np.inf):
        """``center`` may have a column for each view. ``tilt`` is in degrees."""
        center = np.reshape((self.columns - 1) / 2 if center is None else center, (-1, 1, 1))
        sin, cos = np.sin(np.radians(tilt)), np.cos(np.radians(tilt))
        down, angles = (np.arange(rows) - (rows - 1) / 2)[:, None], angles[:, None, None]
        depth = np.zeros((len(angles), rows, self.columns))
        for offset in (-1 / 3, 0, 1 / 3):
            right = np.arange(self.columns) + offset - center
            across, along = right * cos - down * sin, right * sin + down * cos
            lean, climb = across / distance, along / distance
            for mu, x, y, radius, *z in self.parts:
                u = x * np.cos(angles) + y * np.sin(angles)
                beyond = y * np.cos(angles) - x * np.sin(angles)
                sideways = u - across - lean * beyond
                if z:
                    upwards = z[0] - along - climb * beyond
                    slant = (lean * sideways + climb * upwards) ** 2 / (1 + lean**2 + climb**2)
                    miss, stretch = sideways**2 + upwards**2 - slant, 1
                else:
                    miss = sideways**2 / (1 + lean**2)
                    stretch = np.sqrt(1 + climb**2 / (1 + lean**2))
                depth += 2 * mu * stretch * np.sqrt(np.maximum(radius**2 - miss, 0))
        return depth / 3

    def transmission(self, *arguments, **keywords):
        return np.exp(-self.line_integrals(*arguments, **keywords))

    def slice(self, size=None, height=0.0):
        size = size or self.columns
        fine = (np.arange(4 * size) + 0.5) / 4 - size / 2
        image = np.zeros((len(fine), len(fine)))
        for mu, x, y, radius, *z in self.parts:
            squared = radius**2 - ((z[0] - height) ** 2 if z else 0)
            image += mu * ((fine - x) ** 2 + (fine[:, None] + y) ** 2 < squared)
        return image.reshape(size, 4, size, 4).mean(axis=(1, 3))

    def off(self, volume, reference):
        """The root mean square difference within the body, over the body's attenuation."""
        inside = self._replace(parts=self.parts[:1]).slice(volume.shape[-1]) > 0
        return np.sqrt(np.mean((volume - reference)[..., inside] ** 2)) / self.mu


def counted(transmission, photons, seed=0):
    return np.random.default_rng(seed).poisson(photons * transmission).astype(np.float32)


def scan_of(counts, angles, photons, distance=np.inf, **keywords):
    """A scan with an even flat field, and for a cone a pixel of 1 mm."""
    if distance < np.inf:
        keywords |= {"pixel_size": 1.0, "cone": ct.Cone(distance, distance)}
    return ct.Scan(counts, angles, np.full(counts.shape[1:], photons), **keywords)
