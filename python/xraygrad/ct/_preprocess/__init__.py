"""From counts to sinograms: binning, the open beam and the rotation centre."""
