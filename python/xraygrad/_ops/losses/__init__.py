"""Losses between predictions and measurements, element by element."""
