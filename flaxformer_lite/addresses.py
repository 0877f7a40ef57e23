"""Remote addresses, and how they are written down without their secrets.

An address's user, password and query all count as secret, because any of them may be a token or a signature.
Only the code that makes a request sees them.
"""

import re
from typing import Any

HIDDEN = "<hidden>"
"""Stands for a secret in a stored setting."""

# `Path` turns https:// into https:/.
_SCHEME = r"[a-z][a-z0-9+]+://|https?:/"
_PARTS = re.compile(
    rf"(?P<scheme>{_SCHEME})"
    # A password that was not percent-encoded may hold /, ? or #. It then looks like a port that is no number.
    r"(?P<user>(?:[^/?#@\[]*:(?!\d*(?:[/?#]|$))[^@]*@)?(?:[^/?#]*@)?)"
    r"(?P<place>[^?#]*)(?P<query>(?:\?[^#]*)?)(?P<fragment>.*)",
    re.IGNORECASE | re.DOTALL,
)


def is_remote(location: str) -> bool:
    return re.match(r"[a-z][a-z0-9]+://", location) is not None


def is_web(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def has_unescaped_password(address: str) -> bool:
    return bool((parts := _PARTS.fullmatch(address)) and set(parts["user"]) & set("/?#"))


def shown(address: str) -> str:
    """Return an address without its secrets, for names and messages. A local path is left as it is."""
    return _replace_secrets(address, "", "")


def redacted(value: Any) -> Any:
    """Return a setting, or a list or dict of settings, with `HIDDEN` in place of each secret."""
    if isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(redacted, value))
    return _replace_secrets(value, f"{HIDDEN}@", f"?{HIDDEN}") if isinstance(value, str) else value


def redacted_text(text: str) -> str:
    """Return a message with every address in it redacted."""
    rest = r"""\S+?(?=[.,:;'")\]]*(?:\s|$))"""
    text = re.sub(rf"\b(?:{_SCHEME}){rest}", lambda found: redacted(found[0]), text, flags=re.IGNORECASE)
    # One whose scheme was forgotten is taken for a file, and named in the error.
    bare = rf"(?<!\S)(?:[\w.-]+:[^\s/@]+@)?[\w-]+(?:\.[\w-]+)+(?::\d+)?/{rest}"
    return re.sub(bare, lambda found: redacted(f"http://{found[0]}").removeprefix("http://"), text)


def _replace_secrets(address: str, user_mark: str, query_mark: str) -> str:
    if not (parts := _PARTS.fullmatch(address)):
        return address
    scheme, user, place, query, fragment = parts.groups()
    # In a bucket or on the hub, @ may begin a revision, and ? may be part of a file's name.
    is_http = scheme.lower().startswith("http")
    user = user_mark if user and (is_http or ":" in user) else user
    query = query_mark if query and (is_http or "=" in query) else query
    return scheme + user + place + query + fragment
