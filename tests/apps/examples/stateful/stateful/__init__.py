"""Each client keeps an intercept of its own in its state."""
