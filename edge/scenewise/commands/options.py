"""Flags that several subcommands share."""

import argparse

from scenewise.pipeline.settings import NETWORK_DELAY_S, NETWORK_RATE, PipelineSettings


def add_view_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--rotate` and `--region`, the arguments of `View.with_overrides`."""
    parser.add_argument(
        "--rotate", type=int, choices=(0, 90, 180, 270), help="rotate frames clockwise, in degrees"
    )
    parser.add_argument(
        "--region",
        type=parse_region,
        metavar="L,T,R,B",
        help="the region of interest, in fractions of the rotated frame: 0,0,1,0.8 crops a bonnet",
    )


def add_topic_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--topic`."""
    parser.add_argument("--topic", help="the camera to read, if a ROS recording has several")


def add_threshold_argument(parser: argparse.ArgumentParser, per_model: bool = False) -> None:
    """Add `--threshold`. `dict(args.threshold)` maps class names to confidence thresholds."""
    parser.add_argument(
        "--threshold",
        type=parse_class_threshold,
        action="append",
        default=[],
        metavar="[NAME.]CLASS=P" if per_model else "CLASS=P",
        help="the confidence that this class needs to be `ok`; may be repeated",
    )


def add_require_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--require`."""
    parser.add_argument(
        "--require",
        action="append",
        metavar="[NAME=]LABEL,...",
        help="`allowed` is true only while this model gives one of these labels; may be repeated",
    )


def add_provider_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--provider`."""
    parser.add_argument(
        "--provider",
        metavar="NAME[,KEY=VALUE]...",
        help="run the networks on this ONNX Runtime execution provider, such as cuda or openvino",
    )


def add_keyframe_arguments(parser: argparse.ArgumentParser, is_replay: bool) -> None:
    """Add `--network-rate`, and `--network-delay` if the command replays recorded video."""
    parser.add_argument(
        "--network-rate",
        type=float,
        metavar="HZ",
        help="run the networks on keyframes: when the scene changes, and otherwise at this rate; "
        f"0 for every frame ({NETWORK_RATE:g} with a large network, or else 0)",
    )
    if is_replay:
        parser.add_argument(
            "--network-delay",
            type=float,
            default=NETWORK_DELAY_S,
            metavar="S",
            help="with keyframe inference, the networks' latency on the board (%(default)s)",
        )


def build_replay_settings(args: argparse.Namespace) -> PipelineSettings:
    """Return the settings from the flags of `add_view_arguments` and `add_keyframe_arguments`."""
    return PipelineSettings(args.rotate, args.region, args.network_rate, args.network_delay)


def add_key_arguments(parser: argparse.ArgumentParser, binds_socket: bool) -> None:
    """Add `--keys`, and `--insecure` if the command binds a socket."""
    parser.add_argument(
        "--keys", metavar="DIR", help="encrypt links with this key directory from `scenewise keys`"
    )
    if binds_socket:
        parser.add_argument(
            "--insecure",
            action="store_true",
            help="allow binding an address other than loopback without keys",
        )


def parse_region(text: str) -> tuple[float, ...]:
    """Return the comma-separated numbers in `text`. View validates their count and range."""
    try:
        return tuple(float(part) for part in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not four numbers, as in 0,0,1,0.8") from None


def parse_class_threshold(text: str) -> tuple[str, float]:
    """Return the class name and the threshold in CLASS=P."""
    name, _, value = text.rpartition("=")
    try:
        return name, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not CLASS=P, as in water=0.95") from None
