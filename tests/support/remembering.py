"""Probing and tracing depend on a model's settings alone, and take a third of a tiny job. Tests do each once."""

import gc

from shardwise.kernels.library import variant
from shardwise.planning import activations
from shardwise.runtime import assembly


def _settings(spec):
    config = {name: value for name, value in spec.config.to_dict().items() if name != "_name_or_path"}
    shapes = [(name, source.shape) for name, source in spec.sources.items()]
    return repr((spec.model_class, config, shapes, sorted(spec.trained), variant()))


def _remembered(function, key):
    answers = {}

    def call(*args, **kwargs):
        if (name := key(*args, **kwargs)) not in answers:
            answers[name] = function(*args, **kwargs)
        return answers[name]

    return call


def install():
    assembly.probe = _remembered(assembly.probe, lambda spec, _: _settings(spec))
    activations.trace = _remembered(
        activations.trace,
        lambda build, *shape, training: (_settings(build.args[0]), *build.args[1:], *shape, training),
    )
    gc.freeze()  # the libraries' objects, which every collection would search again
