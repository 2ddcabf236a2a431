"""Making inputs: a first one from what the models declare, and others from that."""
