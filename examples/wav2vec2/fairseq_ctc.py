"""fairseq's own CTC criterion. This runs in the fairseq interpreter, beside its model."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from fairseq.criterions.ctc import CtcCriterion, CtcCriterionConfig
from fairseq.data import Dictionary

LETTERS = Path(__file__).parents[2] / ".cache" / "wav2vec2" / "dict.ltr.txt"


def loss(model, audio, real, labels):
    """The sum over the batch. `labels` are padded with -100, as transformers has them."""
    dictionary = Dictionary.load(str(LETTERS))
    task = SimpleNamespace(target_dictionary=dictionary)
    criterion = CtcCriterion(CtcCriterionConfig(sentence_avg=False), task)
    sample = {
        "id": torch.arange(len(labels)),
        "net_input": {"source": audio, "padding_mask": real == 0},
        "target": labels.masked_fill(labels < 0, dictionary.pad()),
    }
    # In eval mode the criterion also scores transcripts, which needs editdistance. It reads this
    # one flag, and the layers below stay in eval mode.
    with mock.patch.object(model, "training", True):
        summed, _tokens, _log = criterion(model, sample)
    return summed
