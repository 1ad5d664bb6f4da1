"""The modules inside a model or a pipeline: their names, their real calls, and their conversion one by one."""
