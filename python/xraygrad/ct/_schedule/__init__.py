"""Scans of any size: slabs, their memory, the workers and the checkpoint."""
