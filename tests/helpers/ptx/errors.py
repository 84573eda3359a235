class Fault(RuntimeError):
    """The kernel did something that is an error on a card, or whose result PTX leaves open.

    The message starts with the kind: out of bounds, misaligned, uninitialized, race, divergence,
    trap, hang or bad launch.
    """


class Unsupported(NotImplementedError):
    """Names something in the PTX that the emulator does not know. The kernel may well be right."""
