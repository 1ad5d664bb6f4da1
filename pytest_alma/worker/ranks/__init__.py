"""A worker that is one of several ranks."""
