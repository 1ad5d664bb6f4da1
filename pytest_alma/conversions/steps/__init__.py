"""The built-in steps. Each module lists one family in `STEPS`; `pytest_alma.backends` carries them out."""
