"""The kernels of ``xraygrad._ops.diffraction``."""
