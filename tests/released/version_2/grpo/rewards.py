def variety(completions, **_):
    return [float(len(set(text))) for text in completions]
