"""Finds a chat on which two templates part, where their texts differ."""

from __future__ import annotations

from ...backends import tokenizer_details
from ...backends.preprocessors import without_comments
from ...backends.templates import TemplateWords, are_one_program, words_in
from ...backends.tokenizers import Tokenizer
from ...core.settings import SettingDifference, unequal
from ...inputs.rare_chats import Chat, chats_for
from ...sides.recordings.scopes import off_the_record
from ..judging.texts import Raised, from_where_they_part, safely
from .asking import ask, ask_both

Tokenizers = tuple[Tokenizer, Tokenizer]


def other_templates(sides: Tokenizers) -> list[SettingDifference]:
    """Those that both have under one name, and that differ in more than their wording."""
    answers = ask_both(sides, tokenizer_details.templates)
    if answers is None:
        return []
    bare = ({name: without_comments(text) for name, text in table.items()} for table in answers)
    names = [template.name for template in unequal(*bare) if template.ref and template.cand]
    differing = (SettingDifference(name, answers[0][name], answers[1][name]) for name in names)
    return [template for template in differing if not are_one_program(template.ref, template.cand)]


def in_a_rarer_branch(sides: Tokenizers) -> list[str]:
    """A sentence and its details. One of transformers' tokenizers renders both templates.

    That is the candidate if it can be, since the reference may be a recording.
    """
    for template in other_templates(sides):
        renderer = next((side for side in sides[::-1] if side.is_of_transformers), None)
        with off_the_record():
            if renderer and (difference := _on_chats(renderer, template)):
                return difference
    return []


def _on_chats(renderer: Tokenizer, template: SettingDifference) -> list[str]:
    def render(text: str, chat: Chat) -> object:
        return ask(renderer, tokenizer_details.rendered, text, chat.messages, chat.options)

    words = safely(words_in, [template.ref, template.cand])
    for chat in chats_for(TemplateWords([], [], []) if isinstance(words, Raised) else words):
        ref = render(template.ref, chat)
        # A port may take chats that the reference refuses.
        if isinstance(ref, Raised) or ref == (cand := render(template.cand, chat)):
            continue
        of_ref, of_cand = from_where_they_part(ref, cand)
        lead = f"they differ in their chat template, for a chat with {chat.about}"
        return [lead, f"reference  {of_ref:.100}", f"candidate  {of_cand:.100}"]
    return []
