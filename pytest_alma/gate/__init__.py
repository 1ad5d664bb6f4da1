"""The merge gate: verdicts against a git ref or a baseline."""
