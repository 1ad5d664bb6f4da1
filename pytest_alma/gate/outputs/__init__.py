"""Compare what one model returns at two commits."""
