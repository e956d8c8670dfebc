"""Everything that a cross-validation split fits, from the texture dictionary to the calibration."""
