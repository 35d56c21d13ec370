"""What the PyTorch and JAX functions share: all that follows from an operator's definition."""
