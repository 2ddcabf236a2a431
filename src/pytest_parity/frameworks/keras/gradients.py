def gradients(*args):
    raise NotImplementedError
