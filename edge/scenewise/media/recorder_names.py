"""The names of the files that `scenewise run --record` writes."""

import re

# Group 1 is the sequence number. The pattern also matches the hidden `.part` file that a power
# cut can leave while an image is being written, so that it counts towards the size limit.
RECORDER_FILE = re.compile(r"\.?scenewise-([0-9]{9,})(-.*\.jpg|-.*\.part|\.jsonl)")
