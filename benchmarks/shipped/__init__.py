"""Pretrained models against what their makers ship, each correct and with a planted fault."""
