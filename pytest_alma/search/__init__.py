"""Searches that measure again and again, and what qualifies as the best result, for them and for the reports."""
