"""The child side: load a job, convert the model, check its outputs, time it."""
