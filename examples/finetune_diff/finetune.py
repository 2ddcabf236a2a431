"""Two short fine-tunes of a sentence encoder, each with other layers frozen.

python examples/finetune_diff/finetune.py OUT
parity diff sentence-transformers/all-MiniLM-L6-v2 OUT/top OUT/biases --html OUT/diff.html
"""

import sys
from pathlib import Path

BASE = "sentence-transformers/all-MiniLM-L6-v2"
# Each fine-tune, with the weights that it trains.
TRAINED = {
    "top": lambda name: name.startswith(("encoder.layer.4.", "encoder.layer.5.")),
    "biases": lambda name: name.startswith("encoder.") and name.endswith(".bias"),
}
QUESTIONS_AND_ANSWERS = [
    ("the port differs in the last digits", "rounding grows with depth"),
    ("outputs change from run to run", "dropout was left on"),
    ("only the short rows of a batch are wrong", "padding leaks through a norm"),
    ("a square layer gives nonsense", "its weight was not transposed"),
]
STEPS = 5


def finetune(is_trained, folder):
    import torch
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(BASE), AutoTokenizer.from_pretrained(BASE)
    for name, weight in model.named_parameters():
        weight.requires_grad = is_trained(name)
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=1e-4)
    sides = [
        tokenizer(list(texts), padding=True, return_tensors="pt")
        for texts in zip(*QUESTIONS_AND_ANSWERS)
    ]
    for _ in range(STEPS):
        questions, answers = (model(**side).last_hidden_state[:, 0] for side in sides)
        scores = 20 * torch.cosine_similarity(questions[:, None], answers, dim=-1)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, torch.arange(len(scores))).backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder


def finetune_all(out):
    return [finetune(is_trained, Path(out) / name) for name, is_trained in TRAINED.items()]


if __name__ == "__main__":
    finetune_all(sys.argv[1])
