"""`pytest-alma bisect`: find the commit that made a benchmark slower."""
