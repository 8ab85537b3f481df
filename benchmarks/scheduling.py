"""What the scheduler is for: speculation over a cold disk, rows that end at different times, and a long chat."""

import json
import time
from dataclasses import replace
from functools import partial

from benchmarks.cold import kept_cold, weight_files
from benchmarks.decoding import Job, converted_for_ctranslate2, forget, with_shardwise
from benchmarks.race import Race, Timed

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LINES, _MOST_NEW = 256, 128


def _speculating(job, search, cold):
    contenders = {
        f"shardwise, --speculate {way}": partial(
            with_shardwise, job, search | {"speculate": way}, max_memory="cpu=1GiB"
        )
        for way in ("auto", "off")
    }
    # The first call shows auto that the disk is cold, and the second makes the draft.
    race = Race(
        f"{job}, {search}, in cpu=1GiB",
        contenders,
        {"shardwise, --speculate off": 2.5 if cold else 0.95},
        warm_ups=1 + cold,
    )
    return kept_cold(race, partial(weight_files, job.model)) if cold else race


def _answering(data, speculate):
    import shardwise

    lm, trees = (
        shardwise.load(CHAT_MODEL, device="cpu", device_map={"": "disk"}),
        (data / "oasst_en_100_tree.jsonl").read_text().splitlines(),
    )
    chats = [[{"role": "user", "content": json.loads(tree)["prompt"]["text"]}] for tree in trees[:6]]

    def work():
        answers, passes = [], 0
        for chat in chats:
            forget(lm)
            answers.append(lm.generate([chat], max_new_tokens=64, do_sample=False, speculate=speculate)[0][0].token_ids)
            passes += lm._session.stats.passes
        print(f"--speculate {speculate}: {sum(map(len, answers)) / passes:.1f} tokens a pass", flush=True)
        return answers

    return work


def _lines(job):
    """The prompts, and the ids of every token that ends a line."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    paragraphs = [line.strip() for line in job.text.read_text().splitlines() if len(line) > 400][:_LINES]
    prompts = [tokenizer.encode(text)[: 8 + at * 29 % 57] for at, text in enumerate(paragraphs)]
    return (
        tokenizer,
        prompts,
        [tokenizer.eos_token_id, *(at for at in range(len(tokenizer)) if "\n" in tokenizer.decode([at]))],
    )


def _our_lines(job):
    import shardwise

    lm, (_, prompts, ends) = shardwise.load(job.model, device=job.device), _lines(job)
    lm._session.spec.generation_config.eos_token_id = ends
    return lambda: forget(lm) or [found[0].token_ids for found in lm.generate(prompts, max_new_tokens=_MOST_NEW)]


def _transformers_lines(job, size):
    """Sorted by length, so that batches have little padding."""
    import transformers

    tokenizer, prompts, ends = _lines(job)
    model, order = (
        transformers.AutoModelForCausalLM.from_pretrained(job.model),
        sorted(range(len(prompts)), key=lambda at: len(prompts[at])),
    )
    tokenizer.pad_token = tokenizer.eos_token

    def work():
        found = {}
        for part in (order[start : start + size] for start in range(0, len(order), size)):
            batch = tokenizer.pad({"input_ids": [prompts[at] for at in part]}, padding_side="left", return_tensors="pt")
            made = model.generate(**batch, max_new_tokens=_MOST_NEW, eos_token_id=ends, pad_token_id=ends[0])
            for at, ids in zip(part, made[:, batch.input_ids.shape[1] :].tolist(), strict=True):
                found[at] = ids[: next((place + 1 for place, token in enumerate(ids) if token in ends), None)]
        return [found[at] for at in sorted(found)]

    return work


def _ctranslate2_lines(job, scratch, size):
    import ctranslate2
    import torch

    tokenizer, prompts, ends = _lines(job)
    generator = ctranslate2.Generator(
        str(converted_for_ctranslate2(job, scratch)), compute_type="float32", intra_threads=torch.get_num_threads()
    )
    options = {"max_batch_size": size, "max_length": _MOST_NEW, "end_token": ends, "return_end_token": True}
    given = list(map(tokenizer.convert_ids_to_tokens, prompts))
    return lambda: [
        found.sequences_ids[0][:_MOST_NEW]
        for found in generator.generate_batch(given, **options, include_prompt_in_result=False)
    ]


def _nearly_all_same(ours, theirs):
    """Among thousands of tokens a few are near ties."""
    return sum(one == other for one, other in zip(ours, theirs, strict=True)) >= 0.97 * len(ours)


def _turn(job, number):
    """The time to the first token of a chat's turn. The turns before it are not timed."""
    import shardwise

    lm = shardwise.load(CHAT_MODEL, device=job.device)
    texts = lm.tokenizer.batch_decode(replace(job, prompts=number, length=200).ids(lm.tokenizer))

    def work():
        chat, _ = [], forget(lm)
        for text in texts:
            chat.append({"role": "user", "content": text})
            started, pieces = (
                time.perf_counter(),
                lm.stream(chat, min_new_tokens=32, max_new_tokens=32, do_sample=False),
            )
            first = next(pieces)
            seconds = time.perf_counter() - started
            chat.append({"role": "assistant", "content": first + "".join(pieces)})
        return Timed(seconds, None)

    return work


def races(options, scratch):
    job = Job(options.model, options.data / "wikitext2_test.txt", options.device, options.dtype, 1, 32, 1)
    large, sizes = replace(job, model=options.large_model), options.batch_sizes or (64,)
    lines = {"shardwise": partial(_our_lines, job)}
    lines |= {f"transformers, {size} at once": partial(_transformers_lines, job, size) for size in sizes}
    if "ctranslate2" in options.peers:
        lines |= {f"CTranslate2, {size} at once": partial(_ctranslate2_lines, job, scratch, size) for size in sizes}
    drafts = {f"--speculate {way}": partial(_answering, options.data, way) for way in ("self", "off")}
    return {
        "speculate-cold-greedy": _speculating(large, {}, cold=True),
        "speculate-cold-sampled": _speculating(large, {"do_sample": True, "seed": 0}, cold=True),
        "speculate-cached": _speculating(large, {}, cold=False),
        "speculate-chat": Race(f"{CHAT_MODEL}, all streamed, six Open-Assistant prompts", drafts, warm_ups=0),
        "lines": Race(
            f"{job.model}, {_LINES} prompts, each to its first new line",
            lines,
            {name: 2 if "transf" in name else 1.3 for name in list(lines)[1:]},
            agree=_nearly_all_same,
            warm_ups=0,
        ),
        "chat-turns": Race(
            f"{CHAT_MODEL}, to a turn's first token",
            {f"turn {number}": partial(_turn, job, number) for number in (1, 10)},
            agree=None,
        ),
    }
