"""A commit's files in a scratch folder, kept apart from the work tree."""
