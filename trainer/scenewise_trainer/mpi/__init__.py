"""MPI collectives, launcher detection and stage timing."""
