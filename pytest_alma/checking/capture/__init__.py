"""Notice what a tracer or an exporter takes for granted while it captures a graph."""
