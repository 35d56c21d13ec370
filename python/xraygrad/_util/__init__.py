"""Plumbing that knows nothing of X-rays or Warp: errors, optional imports and files."""
