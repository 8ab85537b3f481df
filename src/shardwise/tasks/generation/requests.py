"""Gives each request its seed."""

import hashlib

from shardwise.machine.random_state import fresh_seed
from shardwise.tasks.generation.settings import Settings


def seed_at(seed: int, place: int) -> int:
    """The first prompt keeps the seed, so it samples as in transformers. Each later one gets an unrelated seed."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {place}".encode(), digest_size=7).digest()) if place else seed


def seed_of_call(settings: Settings) -> int:
    """Without a seed of its own, a call that samples draws one from torch's generator."""
    if not settings.config.do_sample:
        return 0
    return fresh_seed() if settings.seed is None else settings.seed
