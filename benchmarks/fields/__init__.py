"""Every field of a model's files, changed in turn, with its effect established by use."""
