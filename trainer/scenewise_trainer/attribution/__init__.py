"""`explain`: attributes each class's logit to the regions of a frame."""
