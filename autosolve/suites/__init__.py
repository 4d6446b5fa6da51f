"""Benchmark suites: their files, the simulation or measurement of a case, the results and their plot."""
