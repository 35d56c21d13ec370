"""Device code of xraygrad. Private: nothing here is covered by the compatibility promise."""
