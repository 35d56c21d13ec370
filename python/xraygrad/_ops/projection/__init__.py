"""The X-ray transform, its adjoint, and the geometries that say where the rays run."""
