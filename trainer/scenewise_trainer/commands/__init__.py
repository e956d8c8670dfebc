"""The subcommands that need the `train` extra. `--help` imports this, so it must load quickly."""

import logging

from scenewise.common.process import tune_for_training

COMMANDS = {
    "train": "train a model on labelled images and videos",
    "evaluate": "score a model on labelled images and videos",
    "suggest": "pick the frames most worth labelling, and sort them into directories",
    "explain": "draw which parts of a frame contributed to its top classes",
    "starter": "write a pretrained model of eight outdoor scenes",
    "fetch": "download the other networks' weights, to train offline later",
}

for package in ("scenewise_trainer", "scenewise_export"):
    logging.getLogger(package).setLevel(logging.INFO)
tune_for_training()
