"""Checking a job, running it in this process or on Flower, and owning what that starts."""
