"""Who takes part, with which records: populations, partitions and designs."""
