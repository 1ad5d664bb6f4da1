"""Decide whether an item used the very same things at both commits, so that timing it could show nothing.

A worker gets its job and whatever it reads for itself. So the two jobs are compared, and each use of the project's
files is traced.
"""
