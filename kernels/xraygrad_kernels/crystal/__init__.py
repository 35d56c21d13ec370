"""The kernels that ``xraygrad.crystal`` runs between operators."""
