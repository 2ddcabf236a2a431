"""Every transformers architecture that can be shrunk, with correct ports and wrong ones."""
