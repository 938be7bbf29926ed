"""The built-in models, a user's own, and a model's state as one vector."""
