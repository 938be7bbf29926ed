"""FedAvg as a careful user would write it without fedcmi. Nothing here imports fedcmi."""
