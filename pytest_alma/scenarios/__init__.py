"""The kinds of experiment. Each folder says what a call is, what it counts, and how it is checked."""
