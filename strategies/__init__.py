"""The server's side of training: who trains, how updates combine, and where losses go."""
