"""Which of a loader's options must not be written into a test or a report."""

from __future__ import annotations

import re
from typing import Any, Mapping

# Not `pad_token` and its like, which are a tokenizer's.
_NAMES = re.compile(
    r"((use_)?auth_|hf_|hub_|api_|access_|bearer_|session_|refresh_)?token|.*_(auth|api|access)_token"
    r"|proxies|(.*_)?(secret|passw(or)?d|passphrase|credentials?|authorization|auth)(_.*)?"
    r"|(.*_)?(api|access|secret|private)_?key(_id)?"
)
# A token of Hugging Face's, or an address with a password or a signature in it.
_VALUES = re.compile(r"\bhf_[A-Za-z0-9]{20}|://[^/\s]+@|[?&][\w-]*(token|sig|signature|key)=", re.I)


def is_secret(name: str, value: Any) -> bool:
    """A table is one as soon as anything in it is."""
    if value is None or isinstance(value, bool):  # `token=True` only says to use the stored one
        return False
    if _NAMES.fullmatch(name.lower().replace("-", "_")):
        return True
    if isinstance(value, Mapping):
        return any(is_secret(str(key), item) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return any(is_secret("", item) for item in value)
    return isinstance(value, str) and bool(_VALUES.search(value))
