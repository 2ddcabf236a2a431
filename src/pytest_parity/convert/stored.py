def stored_source(a, b):
    return ""
