"""Which parameters train: all of them, LoRA's adapters, or only those that are named."""

import fnmatch
import glob
from collections.abc import Sequence

import jax.numpy as jnp

from flaxformer_lite.errors import UserError, suggestion
from flaxformer_lite.layers.kernels.quantized import Quantized
from flaxformer_lite.layers.parameters import Param, Params, Specs, flatten, role_of, unflatten
from flaxformer_lite.training.lora import Lora

ROWS = ".added"
"""Ends the path of what added tokens learn beside a frozen table."""


class Tuning(Lora, frozen=True):
    """The `lora` section, and what else trains while the rest is frozen."""

    only: tuple[str, ...] = ()
    """Patterns of the paths that train whole."""
    new: tuple[str, ...] = ()
    """Paths that the starting model lacked. An adapter on random weights would be of no use."""
    added_tokens: tuple[int, int] = (0, 0)
    """The first of their ids, and their number."""

    @property
    def freezes_base(self) -> bool:
        return bool(self.rank or self.only)

    def trained(self, specs: Specs) -> Specs:
        if not self.freezes_base:
            return specs
        declared = flatten(specs)
        named = matching(declared, [*self.only, *map(glob.escape, self.new if self.rank else ())])
        trained = {path: declared[path] for path in named}
        if self.rank:
            adapters = flatten(super().trained(specs))
            trained |= {path: x for path, x in adapters.items() if path.rpartition(".")[0] not in named}
            for path, spec in declared.items() if self.added_tokens[1] else ():
                if role_of(spec) == "table" and spec.axes[0] == "vocab" and path not in named:
                    shape = (self.added_tokens[1], *spec.shape[1:])
                    trained[path + ROWS] = Param(shape, ("added", *spec.axes[1:]), role="table")
        return unflatten(trained)

    def merged(self, params: Params, base: Params) -> Params:
        return super().merged(params, self._with_rows(params, base))

    def attached(self, params: Params, base: Params, specs: Specs) -> Params:
        return super().attached(params, self._with_rows(params, base), specs)

    def _with_rows(self, params: Params, base: Params) -> Params:
        tables, (first, count) = flatten(base), self.added_tokens
        for path, rows in flatten(params).items():
            if not path.endswith(ROWS):
                continue
            table = tables[path := path.removesuffix(ROWS)]
            if isinstance(table, Quantized):
                tables[path] = table.plus(jnp.eye(table.shape[0], count, -first), rows)
            else:
                tables[path] = jnp.asarray(table).at[first : first + count].add(rows.astype(table.dtype))
        return unflatten(tables)


def matching(declared: Specs, patterns: Sequence[str]) -> set[str]:
    """Return the paths that a pattern matches, or that lie in a branch which it matches."""
    chosen: set[str] = set()
    for pattern in map(str.strip, patterns):
        found = {p for p in declared if any(fnmatch.fnmatchcase(p, pattern + end) for end in ("", ".*"))}
        if not found:
            hint = f"Did you mean *.{pattern}?" if any(f".{pattern}." in f"{p}." for p in declared) else None
            raise UserError(
                f"train.only has {pattern!r}, which matches no parameter's path. "
                f"{hint or suggestion(pattern, declared)}"
            )
        chosen |= found
    return chosen
