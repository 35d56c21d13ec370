"""The kernels of ``xraygrad._ops.losses``."""
