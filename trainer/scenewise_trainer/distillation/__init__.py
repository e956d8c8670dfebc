"""`--unlabelled`: a large teacher learns from the labels, and a small student from its outputs."""
