"""Latency under requests that arrive on their own.

Throughput never comes from here, since it would only echo the rate. It is timed in turns first, as for any job.
"""
