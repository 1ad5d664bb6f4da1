"""Throughput over several commits, from their stored results."""
