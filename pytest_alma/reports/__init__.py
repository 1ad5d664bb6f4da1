"""Reports. Each is a pure function of results, and none imports torch."""
