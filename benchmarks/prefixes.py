"""The first token after a long history and a short message, beside reading it all."""

import time
from dataclasses import replace
from functools import partial

from benchmarks.decoding import Job, forget
from benchmarks.race import Race, Timed
from benchmarks.scheduling import CHAT_MODEL

_HISTORY, _MESSAGE, _RENDERED_AGAIN = 4000, 50, 4


def _hybrid(folder):
    """Returns a quarter of Qwen3.5-0.8B's blocks with random weights, and SmolLM2's tokenizer."""
    import transformers

    if not folder.exists():
        sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
        sizes |= {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16, "vocab_size": 49152}
        kinds = {
            "num_hidden_layers": 6,
            "layer_types": ["linear_attention"] * 3 + ["full_attention"] + ["linear_attention"] * 2,
        }
        config = transformers.AutoConfig.for_model("qwen3_5_text", **sizes, **kinds, tie_word_embeddings=True)
        transformers.set_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(CHAT_MODEL).save_pretrained(folder)
    return folder


def _next_turn(job, scratch, kept_in):
    """The turn changes the history's last tokens, as chat templates do. A restart opens the model again."""
    import shardwise

    model = job.model or _hybrid(scratch / "hybrid")
    options = {"prefix_cache_folder": scratch / "prefixes"} if kept_in == "folder" else {}
    load = partial(shardwise.load, model, device=job.device, dtype=job.dtype, **options)
    lm = load()
    (ids,), turns = job.ids(lm.tokenizer), iter(range(100))
    if kept_in:
        lm.generate([ids[:_HISTORY]], max_new_tokens=1)

    def work():
        nonlocal lm
        if kept_in == "folder":
            lm.close()
            lm = load()
        elif not kept_in:
            forget(lm)
        prompt = ids[: _HISTORY - _RENDERED_AGAIN] + ids[next(turns) :][: _MESSAGE + _RENDERED_AGAIN]
        started = time.perf_counter()
        ((found,),) = lm.generate([prompt], max_new_tokens=1)
        return Timed(time.perf_counter() - started, found.token_ids)

    return work


def races(options, scratch):
    dense = Job(CHAT_MODEL, options.data / "wikitext2_test.txt", options.device, options.dtype, 1, _HISTORY, 1)
    rows = {"dense": (dense, "memory"), "hybrid": (replace(dense, model=""), "memory"), "folder": (dense, "folder")}
    return {
        f"prefix-{name}": Race(
            f"{job.model or 'A random hybrid'}, the first token after {_HISTORY} tokens and {_MESSAGE} more",
            {
                f"from the {kept_in}": partial(_next_turn, job, scratch, kept_in),
                "reading it all": partial(_next_turn, job, scratch, None),
            },
            {"reading it all": 10},
            warm_ups=0,
        )
        for name, (job, kept_in) in rows.items()
    }
