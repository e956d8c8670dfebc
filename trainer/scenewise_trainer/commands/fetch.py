"""`scenewise fetch`: download the pretrained weights, for nodes without internet access."""

import argparse

from scenewise_export.backbones.registry import NETWORKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The weights are stored in the Hugging Face cache; HF_HOME sets its location."


def run(args: argparse.Namespace) -> None:
    for name, network in NETWORKS.items():
        print(f"{name}: {network.weights.fetch_file()}")
