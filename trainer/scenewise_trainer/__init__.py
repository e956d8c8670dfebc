"""Training and evaluation: everything that runs on the cluster and not on the board."""
