"""Writes docs/models.md from the sweep's outcomes."""

from collections import defaultdict

import transformers

_HEAD = """# Models

`make sweep` writes this page. It builds a tiny model of each text-generating architecture in transformers {version},
with random weights. Greedy and beam search, likelihoods, a step of default LoRA and the export are then compared
with transformers and PEFT, resident and streamed, on a CPU.
**{passed} of the {compared} that transformers can build small and generate with pass.**

Only text is read. A multimodal model's towers are not loaded or trained, and exports keep them.

## These pass

[Architecture](architecture.md#which-fast-path-serves-what) describes the fast paths. A model without one gives the same
answers more slowly. With "joining" a prompt joins a running batch, and speculation needs "trees".

| Fast paths | `model_type` |
|---|---|
"""
_NAMES = {
    "attention": "attention",
    "packing": "packing",
    "head": "chunked loss",
    "replay": "replay",
    "joining": "joining",
    "trees": "trees",
    "experts": "experts",
}
# By some words of our refusal, the reason that the page gives.
_REASONS = {
    "see those after it": "It is an encoder, in which a token sees those after it",
    "cannot generate text": "transformers cannot generate text with it",
    "needs images": "It needs images",
    "for which the model has no place": "Its checkpoint's keys do not match the class that generates text",
}


def _reason(task, error):
    return next((reason for words, reason in _REASONS.items() if words in error), f"{task} is refused")


def _rows(groups):
    by_size = sorted(groups.items(), key=lambda item: (-len(item[1]), item[0]))
    return "".join(f"| {label.replace('|', '/')} | {', '.join(kinds)} |\n" for label, kinds in by_size)


def text(outcomes):
    passing, others, apart = (defaultdict(list) for _ in range(3))
    for kind, outcome in sorted(outcomes.items()):
        if outcome.passes:
            passing[", ".join(label for name, label in _NAMES.items() if outcome.paths[name]) or "none"].append(kind)
        elif outcome.not_compared:
            apart[outcome.not_compared.partition(". ")[0]].append(kind)
        else:
            reasons = [_reason(task, error) for task, error in outcome.refused.items()]
            others["; ".join([*reasons, *(f"{task} fails the comparison" for task in outcome.failed)])].append(kind)
    passed = sum(map(len, passing.values()))
    head = _HEAD.format(
        version=transformers.__version__, passed=passed, compared=passed + sum(map(len, others.values()))
    )
    table = "\n| Why | `model_type` |\n|---|---|\n"
    return (
        f"{head}{_rows(passing)}\n## These do not\n{table}{_rows(others)}"
        f"\n## These have nothing to be compared with\n{table}{_rows(apart)}"
    )
