"""Results that depend only on their arguments are computed once for all the processes of a test run."""

import functools
import gc
import hashlib
import os
import pickle
import sys
from pathlib import Path

FOLDER = "SHARDWISE_TEST_CACHE"
"""The environment variable that names the run's own temporary folder."""
_frozen_modules = 0


def remembered(function, key=lambda *args, **kwargs: (args, kwargs)):
    """Calls are the same if their keys have the same repr. Each caller gets a copy of its own."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        name = repr((function.__module__, function.__qualname__, key(*args, **kwargs)))
        path = Path(os.environ[FOLDER], hashlib.sha256(name.encode()).hexdigest())
        if not path.exists():
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(pickle.dumps(function(*args, **kwargs)))
            partial.replace(path)
        return pickle.loads(path.read_bytes())

    return call


def _settings(spec):
    from shardwise.kernels.library import variant
    from shardwise.machine.capabilities import TABLE

    config = {name: value for name, value in spec.config.to_dict().items() if name != "_name_or_path"}
    shapes = [(name, source.shape) for name, source in spec.sources.items()]
    return spec.model_class, config, shapes, sorted(spec.trained), variant(), TABLE["cpu"].fast_dropout


def install():
    """Probing and tracing depend on a model's settings alone, and take a third of a tiny job."""
    from shardwise.planning import activations
    from shardwise.runtime import assembly

    assembly.probe = remembered(assembly.probe, lambda spec, _: _settings(spec))
    activations.trace = remembered(
        activations.trace, lambda build, *shape, training: (_settings(build.args[0]), build.args[1:], shape, training)
    )
    freeze_imports()


def freeze_imports():
    """Keeps the collector from searching the libraries' objects again and again. Some are imported only by a test."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 100:
        gc.collect()
        gc.freeze()
        _frozen_modules = len(sys.modules)
