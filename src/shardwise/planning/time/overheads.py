"""What a kind of device spends besides its matrix products. docs/memory.md says how these were set."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Overheads:
    block: float
    """Seconds of Python in each block."""
    replayed_block: float
    expert: float
    """The same for each matrix of a chosen expert."""
    activation: float
    """For each number that a matrix takes or gives: bytes moved, or on the host operations."""
    logit: float
    """The operations of a product that take as long as one logit does."""
    attention: float
    """How many times as long its operations take as those of a matrix product."""
    few_rows: float
    """The same for a product of few rows."""
    unpacking: float
    """Operations for each quantised number that is read."""
    uncached: float = 0
    """The share of the work outside products that follows the speed of memory, and not that of arithmetic."""
    update: float = 1
    """How many times as long the optimizer takes as reading the bytes that it moves."""
    weight_gradient: float = 1
    """How many times as long the product for a weight's gradient takes as the others."""
    repacking: float = 0
    """Operations for each number of a weight, which a product of many rows first puts in another order."""
    widening: float = 0
    """The same for making a float32 copy of a narrow weight."""
    fresh_activations: float = 0
    """If freed memory goes back to the system: the bytes of new pages for each number that a matrix takes or gives."""
    fresh_logits: float = 0
    fresh_weights: float = 0
    """The same for each number that is widened."""
    mapping: float = 1
    """How many times as long mapping a weight takes in a product as it does alone."""
    disk: float = 1
    """How many times as long the disk takes for weights that are read in turn as for one long read."""
    matrix: float = 0
    """Seconds of Python for each matrix, unless the step is replayed."""
    streamed_matrix: float = 0
    drafting: float = 1
    """How many times as long a self draft's steps take as those of a 4-bit model."""
    first_use: float = 1
    """How many times as long the pages of a run's first step take as pages that the system has just taken back."""
    between_processes: float = 1
    """How many times as long their traffic takes as on a typical link."""
    gathering: float = 1
    """The same where they share out the weights."""


ON_HOST = Overheads(
    block=1.5e-4,
    replayed_block=3e-5,
    expert=1.2e-4,
    activation=120,
    logit=340,
    attention=1,
    few_rows=1.25,
    unpacking=2.4,
    uncached=0.73,
    update=1,
    weight_gradient=1.1,
    repacking=50,
    widening=17,
    fresh_activations=8.2,
    fresh_logits=11,
    fresh_weights=2.5,
    mapping=0.38,
    disk=1.4,
    matrix=2.2e-4,
    streamed_matrix=9e-5,
    drafting=1.15,
    first_use=1.6,
    between_processes=0.95,
    gathering=2.5,
)
ON_ACCELERATOR = Overheads(1e-3, 1.7e-4, 6e-5, 8, 2500, 1.5, 1, 100)
