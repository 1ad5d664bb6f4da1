"""What the engines for text generation have in common."""
