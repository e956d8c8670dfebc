"""The manual's camera commands, with stubs for the vendors' programs."""

import os
import re
from contextlib import closing
from threading import Event, Timer

import pytest

from scenewise.imaging.color_conversion import convert_to_bgr
from scenewise.sources.factory import open_source
from tests.support.bundles import write_shell_script
from tests.support.loopback import WAIT_TIMEOUT_S
from tests.support.manual import PAGES, extract_code_blocks

pytestmark = pytest.mark.slow

# NVIDIA's camera plugin prints to standard output, where fdsink also writes unless given `fd`.
GST_LAUNCH_STUB = """
echo GST_ARGUS: Creating output stream
case $* in *fd=3*) exec cat /dev/zero >&3 ;; *) exec cat /dev/zero ;; esac
"""
# One full-range I420 frame of intensity 12. Its last bytes stay buffered without --flush.
RPICAM_VID_STUB = """
case $* in *--flush*) size=460800 ;; *) size=458752 ;; esac
head -c 307200 /dev/zero | tr '\\0' '\\14'
head -c $((size - 307200)) /dev/zero | tr '\\0' '\\200'
"""


@pytest.fixture
def read_first_frame(tmp_path, monkeypatch):
    """A function that stubs a program, and reads a frame from the manual's source that runs it."""
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    settings = "".join(block for page in PAGES for block in extract_code_blocks(page, "toml"))

    def read_first_frame(program_name, stub):
        write_shell_script(tmp_path / program_name, stub)
        source = open_source(re.search(rf'source = "(.*{program_name}.*)"', settings)[1])
        stop_event = Event()
        timeout = Timer(WAIT_TIMEOUT_S, stop_event.set)
        timeout.start()
        with closing(source.read_frames("front", stop_event)) as captured_frames:
            frame = next(captured_frames).frame
        timeout.cancel()
        return frame

    return read_first_frame


def test_raspberry_pi_frames_are_complete_and_full_range(read_first_frame):
    assert (convert_to_bgr(read_first_frame("rpicam-vid", RPICAM_VID_STUB)) == 12).all()


def test_jetson_plugin_log_stays_out_of_frames(read_first_frame):
    assert not read_first_frame("gst-launch-1.0", GST_LAUNCH_STUB).pixels.any()
