"""Steps two sides through a few tokens, and judges their logits."""
