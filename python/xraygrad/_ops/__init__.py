"""The public operators, one family to a folder. No family imports another."""
