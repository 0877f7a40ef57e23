"""What a run keeps from the format in which it began."""

import dataclasses

import jax

from flaxformer_lite.layers.parameters import Param, Specs


def specs_as_begun(specs: Specs, began_in_format: int) -> Specs:
    """Format 1 went by an array's rank, and its optimizer state and adapters are laid out accordingly."""

    def by_rank(spec: Param) -> Param:
        if len(spec.shape) > 2:
            return dataclasses.replace(spec, role="table")
        return (
            dataclasses.replace(spec, role="matrix")
            if spec.axes[:1] == ("experts",) and spec.shape[1:]
            else spec
        )

    return jax.tree.map(by_rank, specs) if began_in_format == 1 else specs
