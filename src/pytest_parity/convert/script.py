def script_of(found):
    return ""
