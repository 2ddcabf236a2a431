"""JSON within the limits: a header, an index, a config or a file of inputs."""

from __future__ import annotations

import json
from typing import Any

from .limits import VALUES, Damaged, check_header, over_limit


def read_json(content: bytes) -> Any:
    check_header(len(content))
    # Every value but the first follows one of these. Those within strings only raise the count.
    values = sum(content.count(mark) for mark in (b",", b"[", b"{"))
    if values > VALUES:
        raise over_limit(f"its JSON has about {values:,} values", VALUES)
    try:
        return json.loads(content)
    except RecursionError:
        raise Damaged("its JSON is nested too deeply to be read; write it again") from None
    except ValueError as error:
        raise Damaged(
            f"its JSON is damaged or cut short ({error}); write or copy it again"
        ) from None
