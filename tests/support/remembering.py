"""Probing and tracing depend on a model's settings alone, and take a third of a tiny job. Tests do each once."""

import gc

from shardwise.kernels.library import variant
from shardwise.model import assembly, footprint


def _settings(blueprint):
    config = {name: value for name, value in blueprint.config.to_dict().items() if name != "_name_or_path"}
    shapes = [(name, source.shape) for name, source in blueprint.sources.items()]
    return repr((blueprint.model_class, config, shapes, sorted(blueprint.trained), variant()))


def _remembered(function, key):
    answers = {}

    def call(*args, **kwargs):
        if (name := key(*args, **kwargs)) not in answers:
            answers[name] = function(*args, **kwargs)
        return answers[name]

    return call


def install():
    assembly.probe = _remembered(assembly.probe, lambda blueprint, _: _settings(blueprint))
    footprint.trace = _remembered(
        footprint.trace,
        lambda build, *shape, training: (_settings(build.args[0]), *build.args[1:], *shape, training),
    )
    gc.freeze()  # the libraries' objects, which every collection would search again
