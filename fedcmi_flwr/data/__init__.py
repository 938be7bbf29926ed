"""Sources of records, the populations made from them, and each run's draw and bits."""
