"""Forward passes without gradients."""
