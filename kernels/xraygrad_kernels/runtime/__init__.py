"""What every kernel uses: its declaration, memory access, the status block and FP64 sums."""
