"""What travels between the server, the nodes and the launcher."""
