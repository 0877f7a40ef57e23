"""Three ways to spread the step over devices: `single`, `pmap` and `fsdp`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from flaxformer_lite.layers.mesh import AXIS
from flaxformer_lite.training.loss import Batch


class Single:
    """Everything on one device, under `jit`. The other strategies override what differs."""

    name = "single"
    axis_name: str | None = None

    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices = list(devices)
        self.mesh = Mesh(np.array(self.devices), (AXIS,))

    def sharding(self, array: Any) -> Any:
        """Where an array of this shape is created or restored, before `spread` takes it."""
        # The newest JAX deprecates the class for a function that older ones lack.
        make = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
        return make(self.mesh.local_devices[0])

    def put(self, array: Any) -> jax.Array:
        """Copy a NumPy array onto its sharding, each device's part alone."""
        if isinstance(array, jax.Array):
            return jax.device_put(array, self.sharding(array))
        return jax.make_array_from_callback(
            array.shape, self.sharding(array), lambda part: np.asarray(array[part], order="C")
        )

    def spread(self, tree: Any) -> Any:
        """Ordinary arrays, laid out as the compiled functions want them."""
        return jax.tree.map(self.put, tree)

    def gather(self, tree: Any) -> Any:
        """The reverse of `spread`: arrays of their ordinary shapes, which may still be sharded."""
        return tree

    def local_rows(self, batch_size: int, microbatches: int) -> Int[np.ndarray, "devices microbatches rows"]:
        """The row numbers that this process must load. Those from `batch_size` up are padding."""
        per_device = -(-batch_size // (len(self.devices) * microbatches))
        rows = np.arange(len(self.devices) * microbatches * per_device, dtype=np.int32)
        mine = [device.process_index == jax.process_index() for device in self.devices]
        return rows.reshape(len(self.devices), microbatches, per_device)[mine]

    def place(self, batch: Batch) -> Batch:
        """Take arrays that begin with the three axes of `local_rows`."""
        return {name: array[0] for name, array in batch.items()}

    def compile(self, function: Callable[..., Any], *, state: Any = None) -> Any:
        """Compile `function(first, base, batch)`. Pass `state` if it returns a new first argument."""
        return jax.jit(function, donate_argnums=() if state is None else 0)


class Pmap(Single):
    """A copy of the state on each device, and a share of the rows."""

    name = "pmap"
    axis_name = AXIS

    def spread(self, tree: Any) -> Any:
        local = self.mesh.local_devices
        sharding = NamedSharding(Mesh(np.array(local), (AXIS,)), PartitionSpec(AXIS))

        def copies(array: Any) -> jax.Array:
            host = np.asarray(array)
            return jax.device_put(np.broadcast_to(host, (len(local), *host.shape)), sharding)

        return jax.tree.map(copies, tree)

    def gather(self, tree: Any) -> Any:
        # A copy, because on a CPU NumPy would share a buffer that the next step overwrites.
        return jax.tree.map(lambda x: np.array(x.addressable_data(0)).reshape(x.shape[1:]), tree)

    def place(self, batch: Batch) -> Batch:
        return batch

    def compile(self, function: Callable[..., Any], *, state: Any = None) -> Any:
        per_device = functools.partial(function, axis_name=AXIS)
        return jax.pmap(per_device, AXIS, devices=self.devices, donate_argnums=() if state is None else 0)


class Fsdp(Single):
    """A share of the rows and of every array on each device. The compiler gathers weights as needed."""

    name = "fsdp"

    def sharding(self, array: Any) -> Any:
        return NamedSharding(self.mesh, split_spec(array.shape, len(self.devices)))

    def place(self, batch: Batch) -> Batch:
        sharding = NamedSharding(self.mesh, PartitionSpec(None, AXIS))

        def join(array: np.ndarray) -> jax.Array:
            rows = array.swapaxes(0, 1).reshape(array.shape[1], -1, *array.shape[3:])
            return jax.make_array_from_process_local_data(sharding, rows)

        return {name: join(array) for name, array in batch.items()}

    def compile(self, function: Callable[..., Any], *, state: Any = None) -> Any:
        @functools.wraps(function)
        def on_mesh(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                return function(*arguments)

        whole = NamedSharding(self.mesh, PartitionSpec())
        if state is None:
            return jax.jit(on_mesh, out_shardings=whole)
        return jax.jit(on_mesh, donate_argnums=0, out_shardings=(jax.tree.map(self.sharding, state), whole))


def split_spec(shape: Sequence[int], devices: int) -> PartitionSpec:
    """Split the longest axis that the devices divide. An array without one is copied to all."""
    even = [axis for axis, size in enumerate(shape) if size % devices == 0]
    if not even:
        return PartitionSpec()
    return PartitionSpec(*[None] * max(even, key=lambda axis: shape[axis]), AXIS)


STRATEGIES = {strategy.name: strategy for strategy in (Single, Pmap, Fsdp)}
