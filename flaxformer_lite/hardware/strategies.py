"""Ways to run one step on the devices: under `jit`, under `pmap`, or sharded over a mesh."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from flaxformer_lite.hardware.layout import DATA, Layout, is_local, tracing_on

Batch = Mapping[str, Any]


class Strategy(abc.ABC):
    """`layout` says where arrays are created or restored, and `spread` then readies them for the step."""

    name: str
    layout: Layout
    axis_name: str | None = None

    def __init__(self, grid: np.ndarray) -> None:
        """Give each row of the `grid` of devices a share of the batch."""
        self.devices, self.row_shards = list(grid.flat), len(grid)
        self._mine = [any(map(is_local, row)) for row in grid]

    def local_rows(self, batch_size: int, microbatches: int) -> Int[np.ndarray, "shards microbatches rows"]:
        """Return the row numbers that this process must load. Those from `batch_size` up are padding."""
        each = -(-batch_size // (self.row_shards * microbatches))
        rows = np.arange(self.row_shards * microbatches * each, dtype=np.int32)
        return rows.reshape(self.row_shards, microbatches, each)[self._mine]

    def spread(self, tree: Any) -> Any:
        """Arrays, or their shapes, as the compiled functions take them."""
        return tree

    def gather(self, tree: Any) -> Any:
        """Undo `spread`, giving arrays of their ordinary shapes, which may still be sharded."""
        return tree

    def one_copy(self, tree: Any) -> Any:
        """Return one copy of replicated arrays, and leave it on a device."""
        return tree

    def for_decoding(self, tree: Any) -> Any:
        """Return one copy of the arrays on a mesh of this process's devices, so that all of them decode."""
        return tree

    @abc.abstractmethod
    def place(self, batch: Batch) -> Batch:
        """Take arrays that begin with the three axes of `local_rows`."""

    def abstract_batch(self, batch: Batch) -> Batch:
        """Return the shapes that `place` would give, without touching a device."""
        return self.place(batch)

    @abc.abstractmethod
    def compile(self, function: Callable[..., Any], *, state: Any = None) -> Any:
        """Compile `function(first, base, batch)`. Pass `state` if it returns a new first argument."""


class Single(Strategy):
    """Everything on one device."""

    name = "single"

    def __init__(self, devices: Sequence[Any]) -> None:
        self.layout = Layout.single(devices)
        super().__init__(self.layout.mesh.devices)

    def place(self, batch: Batch) -> Batch:
        return {name: array[0] for name, array in batch.items()}

    def compile(self, function: Callable[..., Any], *, state: Any = None) -> Any:
        return jax.jit(function, donate_argnums=() if state is None else 0)


class Pmap(Strategy):
    """A copy of the state on each device, and a share of the rows."""

    name = "pmap"
    axis_name = "flaxformer_lite_replicas"

    def __init__(self, devices: Sequence[Any]) -> None:
        self.layout = Layout.single(devices)
        super().__init__(np.array(devices)[:, None])

    def spread(self, tree: Any) -> Any:
        local = list(filter(is_local, self.devices))
        sharding = NamedSharding(Mesh(np.array(local), (self.axis_name,)), PartitionSpec(self.axis_name))

        def copies(array: Any) -> Any:
            shape = (len(local), *array.shape)
            if isinstance(array, jax.ShapeDtypeStruct):
                return jax.ShapeDtypeStruct(shape, array.dtype)
            return jax.device_put(np.broadcast_to(np.asarray(array), shape), sharding)

        return jax.tree.map(copies, tree)

    def gather(self, tree: Any) -> Any:
        # A copy, because on a CPU NumPy would share a buffer that the next step overwrites.
        return jax.tree.map(lambda x: np.array(x.addressable_data(0)).reshape(x.shape[1:]), tree)

    def one_copy(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.addressable_data(0).reshape(x.shape[1:]), tree)

    def for_decoding(self, tree: Any) -> Any:
        mesh = Layout.over(list(filter(is_local, self.devices))).mesh
        return _own_copies(jax.device_put(tree, NamedSharding(mesh, PartitionSpec(DATA))), mesh)

    def place(self, batch: Batch) -> Batch:
        return batch

    def compile(self, function: Callable[..., Any], *, state: Any = None) -> Any:
        per_device = functools.partial(function, axis_name=self.axis_name)
        donated = () if state is None else 0
        return jax.pmap(per_device, self.axis_name, devices=self.devices, donate_argnums=donated)


@functools.partial(jax.jit, static_argnames="mesh")
def _own_copies(tree: Any, mesh: Mesh) -> Any:
    """Return each device's copy, declared to be the same as the others'. Nothing moves between them."""
    specs: dict[str, Any] = dict(in_specs=PartitionSpec(DATA), out_specs=PartitionSpec(), check_vma=False)
    return jax.shard_map(lambda own: jax.tree.map(lambda x: x[0], own), mesh=mesh, **specs)(tree)


class Sharded(Strategy):
    """The rows and the state split by a layout's rules. The compiler adds the communication."""

    def __init__(self, devices: Sequence[Any], *, tensor: int = 1, fsdp: bool = True) -> None:
        self.name, self.layout = "fsdp" if fsdp else "tensor", Layout.over(devices, tensor=tensor, fsdp=fsdp)
        self._rows = NamedSharding(self.layout.mesh, PartitionSpec(None, DATA))
        super().__init__(self.layout.mesh.devices)

    def place(self, batch: Batch) -> Batch:
        def join(array: np.ndarray) -> jax.Array:
            rows = array.swapaxes(0, 1).reshape(array.shape[1], -1, *array.shape[3:])
            return jax.make_array_from_process_local_data(self._rows, rows)

        return {name: join(array) for name, array in batch.items()}

    def abstract_batch(self, batch: Batch) -> Batch:
        def join(array: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = (array.shape[1], self.row_shards * array.shape[2], *array.shape[3:])
            return jax.ShapeDtypeStruct(shape, array.dtype, sharding=self._rows)

        return {name: join(array) for name, array in batch.items()}

    def compile(self, function: Callable[..., Any], *, state: Any = None) -> Any:
        @functools.wraps(function)
        def on_mesh(*arguments: Any) -> Any:
            with tracing_on(self.layout.mesh.abstract_mesh):
                return function(*arguments)

        if state is None:
            return jax.jit(on_mesh, out_shardings=self.layout.whole)
        shardings = jax.tree.map(lambda x: x.sharding, state)
        return jax.jit(on_mesh, donate_argnums=0, out_shardings=(shardings, self.layout.whole))
