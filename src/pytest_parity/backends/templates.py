"""A chat template's code: what it mentions, and whether another is the same in other words."""

from __future__ import annotations

import re
from typing import Any, Iterable, NamedTuple

# transformers' own tag, which marks a span and writes nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
# For these, `message.items` is Python's own, and `message['items']` the field.
_ATTRIBUTES_OF_VALUES = frozenset([*dir(dict), *dir(list), *dir(str)])


class TemplateWords(NamedTuple):
    variables: list[str]  # which a caller may give, as `enable_thinking`
    fields: list[str]  # which a message may have, as `reasoning_content`
    tested: list[str]  # the strings in its conditions, such as roles


def words_in(templates: Iterable[str]) -> TemplateWords:
    """Raises if Jinja is missing, or cannot read one."""
    from jinja2 import nodes

    tree = _parsed("".join(templates))
    variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
    looped_over = {name.name for loop in tree.find_all(nodes.For) for name in _names(loop.target)}
    tested = _strings_in(branch.test for branch in tree.find_all(nodes.If))
    tested |= _strings_in(choice.test for choice in tree.find_all(nodes.CondExpr))
    fields = {access.attr for access in tree.find_all(nodes.Getattr)}
    fields |= _strings_in(access.arg for access in tree.find_all(nodes.Getitem))
    # A condition may name a field too, as in `'name' in message`.
    fields |= set(filter(str.isidentifier, tested))
    return TemplateWords(sorted(variables - looped_over), sorted(fields), sorted(tested))


def are_one_program(first: Any, second: Any) -> bool:
    """But for the spaces and the quotes in their tags, and `a.b` for `a['b']`."""
    try:  # by `repr`, since the nodes of 1, 1.0 and true are equal
        return repr(_with_items(_parsed(first))) == repr(_with_items(_parsed(second)))
    except Exception:  # Jinja is missing, or one of them is no template
        return False


def _parsed(template: str) -> Any:
    """As transformers reads it. A filter's block stands for its own tag."""
    import jinja2

    environment = jinja2.Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,  # taking out its comments may have taken one already
        extensions=["jinja2.ext.loopcontrols"],
    )

    def as_a_filter(tag: re.Match[str]) -> str:
        return tag[1] + ("endfilter" if tag[2] else "filter generation")

    return environment.parse(_GENERATION_TAG.sub(as_a_filter, template))


def _with_items(tree: Any) -> Any:
    from jinja2 import nodes, visitor

    class AsItems(visitor.NodeTransformer):
        def visit_Getattr(self, access: Any) -> Any:
            self.generic_visit(access)
            if access.attr in _ATTRIBUTES_OF_VALUES:
                return access
            return nodes.Getitem(access.node, nodes.Const(access.attr), access.ctx)

    return AsItems().visit(tree)


def _names(target: Any) -> list[Any]:
    return list(getattr(target, "items", [target]))


def _strings_in(expressions: Iterable[Any]) -> set[str]:
    from jinja2.nodes import Const

    parts = (part for whole in expressions for part in (whole, *whole.find_all(Const)))
    return {part.value for part in parts if isinstance(part, Const) and isinstance(part.value, str)}
