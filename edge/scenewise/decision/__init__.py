"""Result types, thresholds and temporal filtering. No sockets and no clock."""
