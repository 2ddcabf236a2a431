"""What a chat template's code mentions, from which chats can be made that take its branches."""

from __future__ import annotations

import re
from typing import Any, Iterable, NamedTuple

# transformers' own tag, which marks a span and writes nothing.
_GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")


class TemplateWords(NamedTuple):
    variables: list[str]  # which a caller may give, as `enable_thinking`
    fields: list[str]  # which a message may have, as `reasoning_content`
    tested: list[str]  # the strings in its conditions, such as roles


def words_in(templates: Iterable[str]) -> TemplateWords:
    """Raises if Jinja is missing, or cannot read one."""
    import jinja2
    from jinja2 import nodes

    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    tree = environment.parse(_GENERATION_TAG.sub("", "".join(templates)))
    variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
    looped_over = {name.name for loop in tree.find_all(nodes.For) for name in _names(loop.target)}
    tested = _strings_in(branch.test for branch in tree.find_all(nodes.If))
    tested |= _strings_in(choice.test for choice in tree.find_all(nodes.CondExpr))
    fields = {access.attr for access in tree.find_all(nodes.Getattr)}
    fields |= _strings_in(access.arg for access in tree.find_all(nodes.Getitem))
    # A condition may name a field too, as in `'name' in message`.
    fields |= set(filter(str.isidentifier, tested))
    return TemplateWords(sorted(variables - looped_over), sorted(fields), sorted(tested))


def _names(target: Any) -> list[Any]:
    return list(getattr(target, "items", [target]))


def _strings_in(expressions: Iterable[Any]) -> set[str]:
    from jinja2.nodes import Const

    parts = (part for whole in expressions for part in (whole, *whole.find_all(Const)))
    return {part.value for part in parts if isinstance(part, Const) and isinstance(part.value, str)}
