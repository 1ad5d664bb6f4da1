"""Run a commit's tests in a pytest of their own, which hands over each job unmeasured."""
