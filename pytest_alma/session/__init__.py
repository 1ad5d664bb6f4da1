"""One experiment from start to end, for the fixture, scripts and commands alike."""
