"""Restraints on the geometry of a molecule."""
