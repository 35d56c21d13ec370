"""A fit beside mbirtorch's, from arrays on the host to a volume on the host."""

import itertools
import time

import numpy as np
import warp as wp

from foam import Foam
from xraygrad import ct


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def cuda(report, device, size=1024, rows=128, views=900):
    """The peer is given the centre, which we find, and tries its settings against the truth."""
    import mbirtorch

    foam = Foam(size, rows)
    with wp.ScopedDevice(device):
        scan = foam.scan(views)
    truth, sinogram = foam.volume(), scan.line_integrals()
    model = mbirtorch.ParallelBeamModel(sinogram.shape, np.float32(scan.angles))

    def error(volume):
        return np.linalg.norm(volume - truth) / np.linalg.norm(truth)

    def theirs(weighting, sharpness):
        weights = mbirtorch.gen_weights(sinogram, weighting)
        model.set_params(sharpness=sharpness)
        seconds, (volume, _) = timed(
            lambda: model.recon(sinogram, weights=weights, print_logs=False, logfile_path=None)
        )
        found = error(np.asarray(volume).transpose(2, 0, 1))
        print(f"mbirtorch, {weighting}, {sharpness=}: {found:.2%} in {seconds:.1f} s", flush=True)
        return found, seconds

    theirs("transmission", 1)  # This compiles it.
    settings = itertools.product(("transmission", "transmission_root"), (-2, -1.5, -1, -0.5, 0, 1))
    their_error, their_seconds = min(itertools.starmap(theirs, settings))
    ct.reconstruct(scan, device=device, iterations=2)
    seconds, result = timed(lambda: ct.reconstruct(scan, device=device))
    work = f"fit, {size}² × {rows}, {views} views, in memory"
    report.add(work, seconds, "mbirtorch", their_seconds, 1)
    verdict = "met" if error(result.volume) < their_error else "MISSED"
    print(f"  {error(result.volume):.2%} from the truth, target under {their_error:.2%}: {verdict}")
