"""What a node does for its clients: local training, and losses on each record."""
