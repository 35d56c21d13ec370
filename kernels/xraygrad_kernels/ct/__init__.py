"""The kernels that ``xraygrad.ct`` runs between operators."""
