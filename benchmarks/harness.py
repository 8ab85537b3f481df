"""ARC-Easy through lm-evaluation-harness, beside its `hf` back end at its best batch size."""

import os
import time
from functools import partial

from benchmarks.race import Race


def _requests(data, scratch, questions, shots):
    """As the harness builds them. The examples before each question are the harness's random draw."""
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    from lm_eval.api.task import ConfigurableTask

    config = {
        "task": "arc_easy",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(data / "arc_easy.jsonl"), "cache_dir": str(scratch / "datasets")},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "{{query}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "num_fewshot": shots,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    task = ConfigurableTask(config=config)
    task.set_fewshot_seed(1234)
    task.build_all_requests(limit=questions)
    return task.instances


def _fastest_batch(lm, requests, sizes):
    """Tried on a sample, as a whole run at each size would take many minutes."""
    sample = sorted(requests, key=lambda request: len("".join(request.args)))[len(requests) // 3 :][: 2 * max(sizes)]

    def seconds(size):
        lm.batch_size_per_gpu = size
        started = time.perf_counter()
        lm.loglikelihood(sample)
        return time.perf_counter() - started

    return min(sizes, key=seconds)


def _contender(back_end, arguments, sizes, *task):
    os.environ["TQDM_DISABLE"] = "1"
    from lm_eval.api.registry import get_model

    if back_end == "shardwise":
        import shardwise.harness  # noqa: F401
    requests, lm = _requests(*task), get_model(back_end)(dtype="float32", **arguments)
    lm.loglikelihood(requests[:4])  # the warm-up
    if sizes:
        lm.batch_size_per_gpu = _fastest_batch(lm, requests, sizes)
        print(f"Of the batch sizes {sizes}, the hf back end is fastest at {lm.batch_size}.", flush=True)
    return lambda: [logprob for logprob, _ in lm.loglikelihood(requests)]


def _close(ours, theirs):
    return max(abs(one - other) for one, other in zip(ours, theirs, strict=True)) < 2e-3


def races(options, scratch):
    def race(title, task, ours, theirs, sizes, target=None):
        contenders = {
            "shardwise": partial(_contender, "shardwise", ours, (), options.data, scratch, *task),
            "hf": partial(_contender, "hf", theirs, options.batch_sizes or sizes, options.data, scratch, *task),
        }
        return Race(title, contenders, {"hf": target}, agree=_close, warm_ups=0)

    resident = {"pretrained": options.model, "device": options.device}
    large = {"pretrained": "EleutherAI/pythia-410m", "device": "cpu"}
    offloaded = large | {
        "device_map": "auto",
        "max_memory": {"cpu": "600MB"},
        "offload_folder": str(scratch / "offload"),
    }
    return {
        "arc-0-shot": race(
            f"{options.model}, 100 questions of ARC-Easy, 0-shot", (100, 0), resident, resident, (8, 16, 32), 4
        ),
        "arc-5-shot": race(
            f"{options.model}, 100 questions of ARC-Easy, 5-shot", (100, 5), resident, resident, (2, 4, 8), 4.5
        ),
        "arc-streamed": race(
            "EleutherAI/pythia-410m, 20 questions of ARC-Easy, in cpu=1GiB beside Accelerate's 600MB",
            *((20, 0), large | {"max_memory": {"cpu": "1GiB"}}, offloaded, (16, 80)),
        ),
    }
