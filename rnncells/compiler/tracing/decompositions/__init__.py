"""torch's operations that the tracer takes apart into simpler ones, by ATen name.

A rule is plain PyTorch that takes the operation's arguments. It raises ``NotImplementedError`` for
those with which it cannot give torch's result. Where torch also returns values that only its own
backward pass reads, a rule gives just the first result.
"""

from __future__ import annotations

from rnncells.compiler.tracing.decompositions import (
    complex,
    fourier,
    images,
    layers,
    layouts,
    linear_algebra,
    lookups,
    reductions,
    selections,
)
from rnncells.compiler.tracing.decompositions.common import Rules

COMPOSITES: Rules = {
    **reductions.RULES,
    **selections.RULES,
    **lookups.RULES,
    **layouts.RULES,
    **images.RULES,
    **layers.RULES,
    **linear_algebra.RULES,
    **fourier.RULES,
    "complex": complex.join,
    "polar": complex.polar,
}
