"""One batch whose rows have different adapters, beside the same batch on the base alone."""

from functools import partial

from benchmarks.decoding import Job, forget, with_shardwise
from benchmarks.race import Race

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_ADAPTERS, _RANK = 4, 16


def random_adapters(model, folder, count):
    """Saves adapters on every linear layer, and returns their folders by name."""
    import peft
    import torch
    import transformers

    base, folders = transformers.AutoModelForCausalLM.from_pretrained(model), {}
    for number in range(count):
        torch.manual_seed(number)
        adapted = peft.get_peft_model(
            base, peft.LoraConfig(r=_RANK, target_modules="all-linear", init_lora_weights=False)
        )
        adapted.save_pretrained(folders.setdefault(f"adapter{number}", folder / f"adapter{number}"))
        base = adapted.unload()
    return folders


def _mixed(job, scratch):
    import shardwise

    adapters = random_adapters(job.model, scratch, _ADAPTERS)
    lm = shardwise.load(job.model, device=job.device, dtype=job.dtype, lora_modules=adapters)
    rows = [{"input_ids": ids, "adapter": f"adapter{at % _ADAPTERS}"} for at, ids in enumerate(job.ids(lm.tokenizer))]
    return lambda: forget(lm) or [found[0].token_ids for found in lm.generate(rows, **job.options)]


def races(options, scratch):
    job = Job(MODEL, options.data / "wikitext2_test.txt", options.device, options.dtype, 16, 32, 1)
    contenders = {
        f"{_ADAPTERS} adapters of rank {_RANK}": partial(_mixed, job, scratch),
        "the base alone": partial(with_shardwise, job),
    }
    return {"adapters": Race(str(job), contenders, {"the base alone": 0.85}, agree=None)}
