"""Fitting the scale and σA, and the steps of a refinement."""
