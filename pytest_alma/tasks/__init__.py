"""From a model's name and a file of data to an experiment, and from its winner to a folder that serves."""
