"""The legacy API, with a strategy of its own."""
