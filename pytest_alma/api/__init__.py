"""Benchmarks without pytest, on the same engine, with the names that alma-torch uses."""
