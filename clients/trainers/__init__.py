"""What runs a group of tasks."""
