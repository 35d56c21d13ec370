"""The kernels of ``xraygrad._optim``."""
