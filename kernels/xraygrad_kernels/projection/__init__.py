"""The kernels of ``xraygrad._ops.projection``."""
