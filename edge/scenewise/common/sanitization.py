"""Makes user-supplied text safe to print: no control characters and no credentials."""

import re


def escape_unprintable(text: str) -> str:
    """Return `text` with control characters escaped, so it cannot inject lines or ANSI codes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def redact_credentials(text: str) -> str:
    """Return `text` without the part after the scheme of any URL that could contain a password.

    Cameras accept passwords in the path and the query, as well as before the host.
    """
    text = re.sub(r"(\w+://)(.*@\S*|[^\s/?]*[/?]\S+)", r"\1…", text)
    return re.sub(r"[^\s:]+:\S*@\S+", "…", text)


def redact_url_path(path: str) -> str:
    """Return `path` with a URL reduced to its scheme, even if `Path` collapsed "://" to ":/"."""
    return re.sub(r"(?s)(\b[A-Za-z]\w+):/.*", r"\1://…", path)
