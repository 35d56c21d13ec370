"""Making Warp arrays for tests, and comparing results."""

import ml_dtypes
import numpy as np
import warp as wp

REALS = [np.float32, np.float64]
BFLOAT16 = ml_dtypes.bfloat16
FLOATS = [np.float16, BFLOAT16, *REALS]


def put(values, dtype=np.float32, offset=0, grad=False):
    """The values on the current device, ``offset`` elements into their allocation."""
    host = np.array(values, dtype=dtype, ndmin=1)
    if not offset or not host.size:
        return wp.array(host, dtype=wp.dtype_from_numpy(host.dtype), requires_grad=grad)
    padded = np.concatenate([np.zeros(offset, host.dtype), host.ravel()])
    return put(padded, dtype, grad=grad)[offset:].reshape(host.shape)


def poisoned(shape, dtype=np.float32, offset=0, grad=False):
    """An output that shows if it is not written."""
    return put(np.full(shape, np.nan), dtype, offset, grad)


def bits(*arrays):
    return [array.numpy().tobytes() for array in arrays]


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
