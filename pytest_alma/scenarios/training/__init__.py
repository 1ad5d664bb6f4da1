"""The parts of the training scenario: a step, the weights that it changes, and its check."""
