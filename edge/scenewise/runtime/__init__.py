"""`scenewise run`: `service` passes frames from `inputs` through `camera_manager` to `outputs`."""
