"""`make demo`: train with mpirun, start the runtime, stream frames to it and watch the labels.

Optional environment variables: DATA (class directories or a CSV), SOURCE (a video, a directory or
a camera) and METHOD.
"""

import os
import shlex
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from demo_data import write_demo_data

import scenewise
from scenewise.common.sanitization import escape_unprintable, redact_credentials
from scenewise.sources.factory import open_source

OUTPUT_DIRECTORY = Path("build/demo")
STARTUP_TIMEOUT_S = 120  # the first start compiles the kernels
MAX_DURATION_S = 30


def main() -> int:
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    # Make does not expand the tilde in `DATA=~/images`.
    data, source = (os.path.expanduser(os.environ.get(key, "")) for key in ("DATA", "SOURCE"))  # noqa: PTH111
    try:
        if source:
            open_source(source)  # only validates `source`, before the slow steps
    except scenewise.ScenewiseError as error:
        sys.exit(f"SOURCE: {error}")
    flags = []
    if source and not data:
        print("No DATA given, so this uses the starter model of eight outdoor scenes.")
        models = [str(OUTPUT_DIRECTORY / "starter.model")]  # an earlier demo.model is kept
        Path(models[0]).unlink(missing_ok=True)  # `starter` would keep an earlier release's file
        run_command("scenewise", "starter", "--out", models[0])
    elif data:
        models = [train_model("demo", data)]
        if not source:
            print("No SOURCE given, so this plays training images, which overstates the accuracy.")
            source = data if Path(data).is_dir() else str(Path(data).parent)
    else:
        print("No DATA given, so these landscapes are synthetic, and far easier than real ones.")
        source, models = train_on_synthetic_data()
        flags = ["--require", "light=day"]
    return stream_and_print_labels([*models, *flags], source)


def train_on_synthetic_data() -> tuple[str, list[str]]:
    """Train scene, light and terrain (grid) models, and annotate a synthetic flight with them.

    Return the flight video's path, and the models as NAME=PATH arguments.
    """
    write_demo_data(data := OUTPUT_DIRECTORY / "drawn")
    legend_flag = "--legend", str(data / "legend.csv")
    models = [
        "scene=" + train_model("demo", str(data / "scene.csv")),
        "light=" + train_model("light", str(data / "light.csv")),
        "terrain=" + train_model("terrain", str(data / "terrain.csv"), *legend_flag),
    ]
    flight, annotated = str(data / "flight.avi"), OUTPUT_DIRECTORY / "painted.mp4"
    annotated.unlink(missing_ok=True)
    run_command("scenewise", "classify", *models, flight, "--annotate", str(annotated), quiet=True)
    print(f"{annotated} shows the labels and the grid on each frame.")
    return flight, models


def train_model(name: str, *arguments: str) -> str:
    """Run `scenewise train` on two MPI ranks, and return the model's path."""
    model_path = str(OUTPUT_DIRECTORY / f"{name}.model")
    flags = ["--method", os.environ.get("METHOD") or "hybrid", "--out", model_path]
    run_command("mpirun", "-n", "2", "scenewise", "train", *arguments, *flags)
    return model_path


def stream_and_print_labels(run_arguments: list[str], source: str) -> int:
    """Send `source` to `scenewise run`, and print each change of label.

    Return the exit status, which is 1 if no frame was classified.
    """
    frames, labels = find_free_endpoints()
    with ExitStack() as stack:
        flags = ["--frames", frames, "--labels", labels]
        runtime = stack.enter_context(start_command("scenewise", "run", *run_arguments, *flags))
        stack.callback(runtime.terminate)
        subscriber = stack.enter_context(scenewise.subscribe(labels))
        deadline_s = time.monotonic() + STARTUP_TIMEOUT_S
        while runtime.poll() is None and time.monotonic() < deadline_s:
            if (message := subscriber.receive(1)) and message.model:
                break
        camera = start_command("scenewise", "camera", source, "--frames", frames)
        stack.enter_context(camera)
        stack.callback(camera.terminate)

        print(f"\nEach change of label, as `scenewise watch {labels}` shows it:", flush=True)
        frame_counts: Counter[str] = Counter()
        previous_labels, deadline_s = None, time.monotonic() + MAX_DURATION_S
        while camera.poll() is None and time.monotonic() < deadline_s:
            if (message := subscriber.receive(0.2)) and message.best:
                frame_counts[message.label or message.status] += 1
                results = message.get_model_results().values()
                current_labels = [result.label or result.status for result in results]
                if current_labels != previous_labels:
                    line = f"  frame {message.frame:>4}  {message.format_summary()}"
                    print(escape_unprintable(line), flush=True)
                previous_labels = current_labels
    counts = ", ".join(f"{name} {count}" for name, count in frame_counts.most_common())
    summary = f"{frame_counts.total()} frames: {counts or 'none arrived'}."
    print(escape_unprintable(f"{summary} Models are in {OUTPUT_DIRECTORY}."))
    return 0 if frame_counts else 1


def run_command(*command: str, quiet: bool = False) -> None:
    """Run `command` to its end. If it fails, exit with its status."""
    if status := start_command(*command, quiet=quiet).wait():
        sys.exit(status)


def start_command(*command: str, quiet: bool = False) -> subprocess.Popen:
    """Print `command` and return its process. `quiet` discards its standard output."""
    print(f"\n$ {shlex.join(map(redact_credentials, command))}", flush=True)
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL if quiet else None
    )


def find_free_endpoints() -> list[str]:
    """Return two free loopback endpoints, because the user's own runtime may hold the defaults."""
    with (
        socket.create_server(("127.0.0.1", 0)) as first,
        socket.create_server(("127.0.0.1", 0)) as second,
    ):
        return [f"tcp://127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]


if __name__ == "__main__":
    sys.exit(main())
