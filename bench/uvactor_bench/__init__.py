"""The benchmark suite and load generator behind `uvactor-bench`. It has no public Python API."""
