"""A model's arrays in their two forms: as they are declared, and as decoding reads them fastest."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from flaxformer_lite.decoding.transposing import as_declared, transpose_for_decoding
from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.inference.stored import Provenance
from flaxformer_lite.layers.parameters import Params, flatten, unflatten
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.part_checks import check_behaviour
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.specs import model_specs


class Weights:
    """Each form is made when it is first asked for, and asking for one never changes the other."""

    def __init__(self, params: Params, *, is_shared: bool, provenance: Provenance | None = None) -> None:
        """Arrays that nobody else holds are rearranged in place, so that they are held only once."""
        self.provenance = provenance or Provenance()
        self._arrays = {path: _frozen(x) for path, x in flatten(params).items()}
        self._declared = (unflatten(self._arrays), self._arrays) if is_shared else None
        """The tree that was handed out, and its arrays by path."""

    def declared(self) -> Params:
        if self._declared is None:
            arrays = self._declared_arrays()
            self._declared = unflatten(arrays), arrays
        self.check_unchanged()
        return self._declared[0]

    def _declared_arrays(self) -> dict[str, Any]:
        return as_declared(self._arrays)

    def check_unchanged(self) -> None:
        """Refuse an assignment into the tree afterwards. JAX needs plain dicts, which cannot refuse it."""
        if self._declared is None:
            return
        now, arrays = flatten(self._declared[0]), self._declared[1]
        if now.keys() != arrays.keys() or any(now[path] is not arrays[path] for path in now):
            self._declared = unflatten(arrays), arrays
            raise UserError(
                "A Model is frozen, so the assignment into its params is undone. Change a copy, such as "
                "jax.tree.map(lambda x: x, model.params), and call dataclasses.replace(model, params=copy)."
            )

    def for_decoding(self, config: ModelConfig, parts: Parts) -> Params:
        check_behaviour(config, parts)
        held = self._declared[1] if self._declared else {}
        self._arrays = jax.device_put(held) if held else self._arrays
        if sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(held)) < current_target().memory / 4:
            transpose_for_decoding(self._arrays, model_specs(config, parts))  # There is room for a copy.
        return unflatten(self._arrays)


def _frozen(array: Any) -> Any:
    """Copy a NumPy array, which could otherwise be changed in place."""
    if isinstance(array, np.ndarray) and array.flags.writeable:
        (array := array.copy()).flags.writeable = False
    return array


class LiveWeights(Weights):
    """A run's own arrays. It decodes with its adapters beside the base, and merges them only when asked."""

    def __init__(self, attached: Callable[[], Params], merged: Callable[[], Params]) -> None:
        super().__init__({}, is_shared=False)
        self._attached, self._merged = attached, merged

    def _declared_arrays(self) -> dict[str, Any]:
        return flatten(self._merged())

    def for_decoding(self, config: ModelConfig, parts: Parts) -> Params:
        return self._attached()
