"""Grid models, which learn a label for each cell of the frame from segmentation masks."""
