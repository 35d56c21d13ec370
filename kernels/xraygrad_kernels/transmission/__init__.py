"""The kernels of ``xraygrad._ops.transmission``."""
