"""Beer-Lambert transmission of one energy or a spectrum, and the likelihood of counts."""
