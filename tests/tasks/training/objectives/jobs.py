"""A small job for each objective."""

from tests.support import models, oracle

PAIRS = [
    {"prompt": "The sky is", "chosen": " blue and wide", "rejected": " green"},
    {"prompt": "Two and two make", "chosen": " four", "rejected": " five or so"},
    {"prompt": "A", "chosen": "bc", "rejected": "bd"},
]
TEXTS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
PROMPTS = [{"prompt": pair["prompt"], "modulus": 3 + at} for at, pair in enumerate(PAIRS)]
OBJECTIVES = ["dpo", "distill", "grpo"]


def remainders(completion_ids, modulus):
    return [sum(ids) % each for ids, each in zip(completion_ids, modulus, strict=True)]


def teacher_in(scratch, family):
    name = "flan-t5" if family == "t5" else "opt"
    return models.save(models.build(name, **models.two_blocks(name)), scratch / "teacher")


def job(objective, folder, scratch, family="gpt2", **changes):
    own = {
        "dpo": lambda: {"data": PAIRS, "beta": 0.3},
        "distill": lambda: {"data": TEXTS, "teacher_model": teacher_in(scratch, family)},
        "grpo": lambda: {
            "data": PROMPTS,
            "reward_funcs": remainders,
            "num_generations": 3,
            "max_completion_length": 6,
            "beta": 0.2,
            "temperature": 0.8,
        },
    }[objective]()
    return (
        oracle.SGD
        | {"model": folder, "objective": objective, "device": "cpu", "eval_data": own["data"][:2]}
        | own
        | changes
    )
