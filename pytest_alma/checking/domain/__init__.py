"""Find the inputs that a captured graph is right for."""
