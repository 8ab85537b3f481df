"""Times shardwise beside its peers, and fails if their outputs differ."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import (
    adapters,
    command,
    decoding,
    engine,
    formats,
    harness,
    long_sequences,
    objectives,
    prefixes,
    race,
    research,
    scheduling,
    training,
)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data files that docs/performance.md lists")
    parser.add_argument("only", nargs="*", help="run only the workloads whose names start with one of these")
    parser.add_argument("--model", default="openai-community/gpt2", help="in place of gpt2")
    parser.add_argument("--large-model", default="EleutherAI/pythia-410m", help="to stream, and to hold in 4 bits")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"], help="for decoding and training")
    parser.add_argument("--gpu-budget", default="1GiB", help="for streaming to a GPU")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--warm-ups", type=int, help="untimed turns first, in place of each workload's own")
    parser.add_argument("--peers", nargs="*", default=["ctranslate2", "llama.cpp"], help="the optional ones to include")
    parser.add_argument("--batch-sizes", type=int, nargs="*", help="those to try for the peers that need one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        races = {}
        of_inference = (decoding, scheduling, engine, prefixes, adapters, formats, command, harness)
        for kind in (*of_inference, training, objectives, research, long_sequences):
            races |= kind.races(options, Path(scratch))
        chosen = [each for name, each in races.items() if name.startswith(tuple(options.only) or "")]
        if options.warm_ups is not None:
            chosen = [replace(each, warm_ups=options.warm_ups) for each in chosen]
        if not chosen:
            parser.error(f"the workloads are: {', '.join(races)}")
        agreed = [race.report(each, *race.run(each, options.repeats, options.device, options.dtype)) for each in chosen]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
