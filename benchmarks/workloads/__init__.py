"""The work that the benchmarks time, written once for each style of library."""
