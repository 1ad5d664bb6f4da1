"""The code behind the built-in steps. Only a worker imports it."""
