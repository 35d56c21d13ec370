"""The kernels of ``xraygrad._ops.restraints``."""
