"""From sinograms to slices: filtered backprojection, and the fit to the counts."""
