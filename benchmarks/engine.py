"""What sharing an engine gives: threads in one batch, and a stream that goes on while a long prompt is read."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise

from benchmarks.decoding import Job, forget, with_shardwise
from benchmarks.race import Race, Timed
from benchmarks.scheduling import CHAT_MODEL


def _threads(job):
    import shardwise

    lm = shardwise.load(job.model, device=job.device, dtype=job.dtype)
    prompts = job.ids(lm.tokenizer)

    def work():
        forget(lm)
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: lm.generate([prompt], **job.options)[0][0].token_ids, prompts))

    return work


def _joining(job, beside_a_stream):
    """Times the prompt alone, or the longest pause in a stream that it joins, on an engine like a server's."""
    import shardwise
    from shardwise.machine.process import process_settings
    from shardwise.options.generation import GenerationOptions

    lm = shardwise.load(job.model, device=job.device, dtype=job.dtype)
    session, (prompt,) = lm._session, job.ids(lm.tokenizer)
    settings = session.settings(GenerationOptions(min_new_tokens=job.new_tokens, max_new_tokens=job.new_tokens))

    @process_settings()
    def work():
        engine = session.engine(job.length + job.new_tokens, settings)
        forget(lm)
        if beside_a_stream:
            stream = engine.add(replace(session.request("Hello", settings), streamed=True))
            for _ in range(4):
                engine.step()
        number, times = engine.add(replace(session.request(prompt, settings), new_tokens=1)), [time.perf_counter()]
        while number in engine.unfinished:
            outputs = engine.step()
            if any(output.deltas or output.ended for output in outputs):
                times.append(time.perf_counter())
        assert not beside_a_stream or stream in engine.unfinished
        engine.suspend()
        return Timed(max(later - earlier for earlier, later in pairwise(times)), None)

    return work


def races(options, scratch):
    batch = Job(options.model, options.data / "wikitext2_test.txt", options.device, options.dtype, 8, 64, 1)
    long = replace(batch, model=CHAT_MODEL, prompts=1, length=4000, new_tokens=128)
    threads = {"a thread for each": partial(_threads, batch), "one batch": partial(with_shardwise, batch)}
    pauses = {"the longest pause": partial(_joining, long, True), "the prompt alone": partial(_joining, long, False)}
    return {
        "engine-threads": Race(str(batch), threads, {"one batch": 0.83}, agree=batch.agree),
        "engine-pause": Race(
            f"{CHAT_MODEL}, a prompt of 4,000 tokens joins a stream",
            pauses,
            {"the prompt alone": 10},
            agree=None,
            warm_ups=0,
        ),
    }
