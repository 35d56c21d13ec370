"""Simulate each artefact, and draw a slice before and after its correction into artefacts/."""

from pathlib import Path

import numpy as np
import warp as wp
from matplotlib.figure import Figure
from scipy import ndimage

import xraygrad as xg
from xraygrad import ct

SIZE, PHOTONS = 128, 2e4
HALF_TURN, WHOLE_TURN = np.radians(np.arange(180)), np.radians(np.arange(0, 360, 1.5))
rng = np.random.default_rng(0)
truth = ct.simulate_scan(SIZE, views=1, rows=1)[1]


def transmission(volume, geometry):
    return np.exp(-xg.project(wp.array(volume), geometry).numpy())


def scan_of(transmitted, angles=HALF_TURN, **keywords):
    flat = np.full(transmitted.shape[1:], PHOTONS)
    return ct.Scan(rng.poisson(PHOTONS * transmitted), angles, flat, **keywords)


def first_slice(scan, method="fbp", **options):
    return ct.reconstruct(scan, method=method, **options).volume[0]


def centred(image):
    """Pad or crop a slice to the phantom's size."""
    padded = np.pad(image, SIZE // 2)
    start = (len(padded) - SIZE) // 2
    return padded[start : start + SIZE, start : start + SIZE]


def draw(name, before, after, titles=("--no-instrument", "by default"), expected=None):
    expected = faultless if expected is None else expected
    before, after = centred(before), centred(after)
    errors = [
        np.linalg.norm(each - expected) / np.linalg.norm(expected) for each in (before, after)
    ]
    print("{}: {:.0%} from the faultless slice before, and {:.0%} after".format(name, *errors))
    assert errors[1] < 0.6 * errors[0]
    figure = Figure(figsize=(5.4, 2.9), layout="constrained")
    for axes, image, title in zip(figure.subplots(1, 2), (before, after), titles, strict=True):
        axes.imshow(image, "gray", vmin=0, vmax=truth.max(), interpolation="bilinear")
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    Path("artefacts").mkdir(exist_ok=True)
    figure.savefig(f"artefacts/{name}.png", dpi=90)


def without_and_with(name, scan):
    draw(name, first_slice(scan, instrument=False, center=(SIZE - 1) / 2), first_slice(scan))


clean = transmission(truth, xg.ParallelBeam(HALF_TURN, SIZE))
faultless = first_slice(scan_of(clean))

striped = clean.copy()
striped[..., 40] *= 0.8
striped[..., 78:84] *= 0.88
striped[90:, :, 52] *= 1.3
without_and_with("rings", scan_of(striped))

without_and_with("zingers", scan_of(clean + 0.9 * (rng.random(clean.shape) < 0.003)))

# The beam's own stripes slide by two pixels between the flat before and the flat after.
beam = 1 + 0.12 * np.sin((np.arange(SIZE) - np.linspace(0, 2, 182)[:, None, None]) / 2.2)
counts, flats = rng.poisson(PHOTONS * beam[1:-1] * clean), PHOTONS * beam[[0, -1]]
without_and_with("flats", ct.Scan(counts, HALF_TURN, flats, flat_positions=[0, 180]))

scan = scan_of(clean)
draw("centre", first_slice(scan, center=66.5), first_slice(scan), ("--center 66.5", "by default"))

scan = scan_of(transmission(truth, xg.ParallelBeam(WHOLE_TURN, 74, center=9.5)), WHOLE_TURN)
before, after = first_slice(scan, "fit", size=74), first_slice(scan, "fit")
draw("half-acquisition", before, after, ("--size 74, the detector's width", "by default"), truth[0])

scan = scan_of(clean[..., 26:-26])
before, after = first_slice(scan, "fit", size=76), first_slice(scan, "fit")
titles = "--size 76, the detector's width", "by default"
draw("local", before, after, titles, centred(truth[0, 26:-26, 26:-26]))

tall = ndimage.rotate(np.repeat(clean, 96, axis=1), 3, (1, 2), reshape=False, mode="nearest")
scan = scan_of(tall)
results = (ct.reconstruct(scan, method="fbp", instrument=choice) for choice in (False, True))
draw("tilt", *(result.volume[6] for result in results))

scan = scan_of(np.repeat(clean, 24, axis=1) ** np.hanning(26)[1:-1, None])
on_its_side = scan_of(scan.transmission().transpose(0, 2, 1))
before = ct.reconstruct(on_its_side, method="fbp", center=11.5, size=SIZE).volume[SIZE // 2]
after = ct.reconstruct(scan, method="fbp").volume[12]
draw("transposed", before, after, ("by default", "--transpose"))

cone = xg.ConeBeam(WHOLE_TURN, 1, SIZE, source_to_axis=200, source_to_detector=400, pixel_size=2)
optics = {"pixel_size": 2.0, "cone": ct.Cone(200, 400)}
without_and_with("sense", scan_of(transmission(truth, cone), -WHOLE_TURN, **optics))

steady = transmission(truth, xg.ParallelBeam(WHOLE_TURN, SIZE))
shaken = [ndimage.shift(view, (0, rng.normal(0, 2)), mode="nearest") for view in steady]
scan = scan_of(np.array(shaken), WHOLE_TURN)
draw("shifts", first_slice(scan), first_slice(scan, fit="shifts"), ("by default", "--fit shifts"))

# By the transport of intensity equation, δ/β = 12.7 gives fringes 2.5 pixels long in this set-up.
blurred = ndimage.gaussian_filter1d(clean, 0.8)
scan = scan_of(blurred - 2.5**2 * ndimage.laplace(blurred, axes=[2]), pixel_size=1e-3)
after = first_slice(scan, paganin=12.7, energy="20keV", distance="100mm")
draw("fringes", first_slice(scan), after, ("by default", "--paganin 12.7"))
