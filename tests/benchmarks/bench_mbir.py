"""A fit beside mbirtorch's, from arrays on the host to a volume on the host."""

import functools
import time

import numpy as np
import warp as wp

from arrays import relative_error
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

    def theirs(weighting, sharpness):
        """Return the call to time, which leaves out the making of the weights."""
        weights = mbirtorch.gen_weights(sinogram, weighting)
        model.set_params(sharpness=sharpness)
        return lambda: model.recon(sinogram, weights=weights, print_logs=False, logfile_path=None)

    @functools.cache
    def their_error(weighting, sharpness):
        volume, _ = theirs(weighting, sharpness)()
        found = relative_error(np.asarray(volume).transpose(2, 0, 1), truth)
        print(f"mbirtorch, {weighting}, {sharpness=}: {found:.2%} from the truth", flush=True)
        return found

    def best_setting(weighting, sharpness=-1.0):
        """Change the sharpness by a half at a time, for as long as that lowers the error."""
        for step in (0.5, -0.5):
            while their_error(weighting, sharpness + step) < their_error(weighting, sharpness):
                sharpness += step
        return weighting, sharpness

    settings = map(best_setting, ("transmission", "transmission_root"))
    best = min(settings, key=lambda setting: their_error(*setting))
    their_seconds, _ = timed(theirs(*best))
    ct.reconstruct(scan, device=device, iterations=2)
    seconds, result = timed(lambda: ct.reconstruct(scan, device=device))
    work = f"fit, {size}² × {rows}, {views} views, in memory"
    report.add(work, seconds, "mbirtorch", their_seconds, 1)
    ours, target = relative_error(result.volume, truth), their_error(*best)
    verdict = "met" if ours < target else "MISSED"
    print(f"  {ours:.2%} from the truth, target under {target:.2%}: {verdict}")
