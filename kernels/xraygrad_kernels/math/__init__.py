"""Mathematical functions that Warp lacks, or computes too slowly on the CPU."""
