"""The user's own measure of a model, and the data that calibrates one."""
