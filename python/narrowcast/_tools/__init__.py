"""The tuner, the benchmarks and the check of a GPU."""
