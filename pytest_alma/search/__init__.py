"""Searches that measure again and again."""
