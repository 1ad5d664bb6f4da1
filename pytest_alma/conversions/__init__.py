"""Conversions by name: steps, chains, selectors and the catalogue. Nothing here imports torch."""
