"""Gaps, information, bounds and intervals, as pure functions on arrays. Logs are natural."""
