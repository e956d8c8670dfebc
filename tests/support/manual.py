"""The manual's pages, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page, language):
    """Return the text of each fenced block of `language` in the Markdown file `page`."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def split_commands(block):
    """Return a shell example's commands, with continuation lines joined and comments removed."""
    joined = re.sub(r"\\\n|(?<=&&)\n", " ", re.sub(r"(^| +)#.*", "", block, flags=re.M))
    return [line for line in joined.splitlines() if line]
