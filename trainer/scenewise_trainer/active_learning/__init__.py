"""`suggest`: active learning, which selects the unlabelled frames that are most worth labelling."""
