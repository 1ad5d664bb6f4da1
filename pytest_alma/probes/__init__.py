"""Untimed looks at a running model: its memory, its operators, its GPU."""
