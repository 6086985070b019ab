"""narrowcast in transformers' `from_pretrained`. Importing this module registers its quantizers."""

from narrowcast._checkpoint import needing_the_extra

with needing_the_extra():
    from narrowcast._checkpoint import loading, saving  # noqa: F401
    from narrowcast._checkpoint.quantizing import NarrowcastConfig

__all__ = ["NarrowcastConfig"]
