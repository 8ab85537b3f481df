"""Hidden states beside Accelerate's offloading, and training the top of a model beside training all of it."""

import json
import time
from dataclasses import replace
from functools import partial
from itertools import islice

from benchmarks import training
from benchmarks.race import Race, tenfold

_TEXTS = 200


def _texts(data, count):
    """ARC-Easy's questions, less the word with which all begin, whose pass only we could share."""
    with (data / "arc_easy.jsonl").open() as lines:
        yield from (json.loads(line)["query"].removeprefix("Question: ") for line in islice(lines, count))


def _middle(model):
    import transformers

    return transformers.AutoConfig.from_pretrained(model).num_hidden_layers // 2


def _with_shardwise(model, data, count):
    import shardwise

    lm = shardwise.load(model, device="cpu", dtype="float32", max_memory={"cpu": "1GiB"})
    states = partial(lm.hidden_states, layers=[_middle(model)], pooling="mean")
    list(states(_texts(data, 2)))  # the warm-up
    return lambda: [each[0, :8].tolist() for at, each in enumerate(states(_texts(data, count))) if at < _TEXTS]


def _with_accelerate(name, data, scratch, sizes):
    """It has no head, and batches texts of like lengths."""
    import torch
    import transformers

    offloaded = {"device_map": "auto", "max_memory": {"cpu": "600MB"}, "offload_folder": scratch / "offload"}
    model = transformers.AutoModel.from_pretrained(name, dtype="float32", **offloaded)
    tokenizer, layer = transformers.AutoTokenizer.from_pretrained(name), _middle(name)
    tokenizer.pad_token = tokenizer.eos_token

    @torch.no_grad()
    def pooled(texts, size):
        order, found = sorted(texts, key=lambda text: len(tokenizer.encode(text))), {}
        for batch in (order[at : at + size] for at in range(0, len(order), size)):
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            states = model(**inputs, output_hidden_states=True, use_cache=False).hidden_states[layer]
            mask = inputs["attention_mask"][:, :, None]
            found |= zip(batch, ((states * mask).sum(1) / mask.sum(1))[:, :8].tolist(), strict=True)
        return [found[text] for text in texts]

    def seconds(size):
        started = time.perf_counter()
        pooled(texts, size)
        return time.perf_counter() - started

    texts = list(_texts(data, _TEXTS))
    pooled(texts[:2], 2)  # the warm-up
    size = min(sizes, key=seconds) if len(sizes) > 1 else sizes[0]
    print(f"Of the batch sizes {sizes}, Accelerate is fastest at {size}.", flush=True)
    return partial(pooled, texts, size)


def _close(ours, theirs):
    return max(abs(a - b) for rows in zip(ours, theirs, strict=True) for a, b in zip(*rows, strict=True)) < 2e-3


def _top_quarter(job, **changes):
    """Everything but the last quarter of the blocks is frozen."""
    import transformers

    from shardwise.compat import build_empty

    config = transformers.AutoConfig.from_pretrained(job.model)
    model = build_empty(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, config.dtype)
    top = [f".{at}." for at in range(config.num_hidden_layers * 3 // 4, config.num_hidden_layers)]
    frozen = [name for name, _ in model.named_parameters() if not any(part in name for part in top)]
    return training.with_shardwise(job, freeze=frozen, **changes)


def races(options, scratch):
    model, ours = options.large_model, partial(_with_shardwise, options.large_model, options.data)
    theirs = partial(_with_accelerate, model, options.data, scratch, options.batch_sizes or (25, 50, 100))
    job = training.Job(model, options.device, options.data, False, options.dtype, count=2)
    return {
        "states": Race(
            f"{model}, mean-pooled states of {_TEXTS} texts from the middle block, in cpu=1GiB beside 600MB",
            {"shardwise": partial(ours, _TEXTS), "Accelerate": theirs},
            {"Accelerate": 3},
            agree=_close,
            warm_ups=0,
        ),
        "growth-states": replace(tenfold(ours, _TEXTS, 10 * _TEXTS, "texts whose states are read"), warm_ups=0),
        "freeze": Race(
            f"{model}, one step on 2 x 512 tokens",
            {
                "the top quarter of the blocks": partial(_top_quarter, job, dropout=0),
                "every weight": partial(training.with_shardwise, job, dropout=0),
            },
            {"every weight": 1.67},
            agree=None,
        ),
    }
