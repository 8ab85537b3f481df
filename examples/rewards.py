"""A reward function for `shardwise train --objective grpo`. Each row of the data has a `prompt` and an `answer`."""


def has_answer(completions, answer, **others):
    return [float(str(right) in completion) for completion, right in zip(completions, answer, strict=True)]
