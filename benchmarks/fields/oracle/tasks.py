"""What users do with a model of transformers, whatever it takes in."""

from __future__ import annotations

from pathlib import Path

import transformers

from benchmarks.fields.oracle.effects import Results
from benchmarks.fields.oracle.samples import VERY_LONG, random_ids

FEW_TOKENS = 3


def use_named_class(folder: Path, model, inputs) -> Results:
    """A server that is told no task loads the class that the config names, if it names one."""
    names = model.config.architectures or [type(model).__name__]
    named = getattr(transformers, names[0])
    if named is not type(model):
        model = named.from_pretrained(folder)
    yield "the class that the config names", model(**inputs)


def use_labels(model, inputs) -> Results:
    logits = model(**inputs).logits
    label_ids = model.config.label2id
    yield "scores by label", {label: logits[:, index] for label, index in label_ids.items()}


def generated(model, inputs, **settings) -> dict:
    """With the scores, since a penalty or a cut-off may leave one draw as it was."""
    output = model.generate(**inputs, return_dict_in_generate=True, output_scores=True, **settings)
    return {name: output.get(name) for name in ("sequences", "scores", "sequences_scores")}


def use_generation(model, batch) -> Results:
    yield "generate", model.generate(**batch)
    yield "generate, with scores", generated(model, batch)
    yield "generate at length", generated(model, batch, max_new_tokens=20)
    for name, sampling in {"greedily": False, "by sampling": True}.items():
        settings = {"do_sample": sampling, "num_beams": 1, "max_new_tokens": 12}
        yield f"generate {name}", generated(model, batch, **settings)
    # A least length bans every end token, so the scores show one that was never drawn.
    exact = {"min_new_tokens": FEW_TOKENS, "max_new_tokens": FEW_TOKENS}
    yield "generate with no end", generated(model, batch, do_sample=False, num_beams=1, **exact)


def use_very_long_text(model, vocabulary_size: int) -> Results:
    ids = random_ids(vocabulary_size, 1, VERY_LONG)
    yield "forward, very long", model(input_ids=ids, logits_to_keep=FEW_TOKENS)
