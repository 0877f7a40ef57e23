"""Where an array lives: a mesh of devices, and rules from an array's named axes to the mesh's axes."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Shaped

DATA, TENSOR = "flaxformer_lite_data", "flaxformer_lite_tensor"
"""The mesh's axes. Devices along the first have different rows; those along the second share each layer."""

ANY = "*"
Rules = tuple[tuple[str, str], ...]
"""(an array's axis, the mesh's axis), in order of preference. Each axis of either is used at most once."""

TENSOR_RULES: Rules = (("heads", TENSOR), ("hidden", TENSOR), ("vocab", TENSOR))
FSDP_RULES: Rules = (*TENSOR_RULES, ("width", DATA), (ANY, DATA))
_ACTIVATION_RULES: Rules = (("batch", DATA), *TENSOR_RULES)


class Declared(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def axes(self) -> tuple[str, ...]: ...


def _partition(mesh: Any, rules: Rules, shape: Sequence[int], axes: Sequence[str | None]) -> PartitionSpec:
    """Map an array's named axes to the mesh's. An axis that the devices do not divide is left whole."""
    chosen: list[str | None] = [None] * len(shape)
    for wanted, mesh_axis in rules:
        for index, (name, size) in enumerate(zip(axes, shape, strict=False)):
            free = chosen[index] is None and mesh_axis not in chosen and mesh.shape[mesh_axis] > 1
            if free and wanted in (name, ANY) and size % mesh.shape[mesh_axis] == 0:
                chosen[index] = mesh_axis
    return PartitionSpec(*chosen)


@dataclasses.dataclass(frozen=True)
class Layout:
    mesh: Any
    rules: Rules = ()

    @classmethod
    def single(cls, devices: Sequence[Any]) -> "Layout":
        """Everything on the first of these devices that belongs to this process."""
        return cls.over([next(device for device in devices if is_local(device))])

    @classmethod
    def over(cls, devices: Sequence[Any] | int, *, tensor: int = 1, fsdp: bool = False) -> "Layout":
        """Given only a number of devices, a layout can count bytes but cannot place arrays."""
        rules = FSDP_RULES if fsdp else TENSOR_RULES
        if isinstance(devices, int):
            return cls(AbstractMesh((devices // tensor, tensor), (DATA, TENSOR)), rules)
        grid = np.array(devices).reshape(-1, tensor)  # Neighbours share a layer, because they talk the most.
        if len(devices) == 8 and devices[0].platform == "tpu" and all(map(is_local, devices)):
            # This puts them in the order of their ring.
            grid = jax.make_mesh(grid.shape, (DATA, TENSOR), devices=devices).devices
        return cls(Mesh(grid, (DATA, TENSOR)), rules)

    @property
    def row_shards(self) -> int:
        return self.mesh.shape[DATA]

    @property
    def tensor(self) -> int:
        return self.mesh.shape[TENSOR]

    @property
    def whole(self) -> Any:
        """Return the sharding of an array that is not split."""
        return self._sharding(PartitionSpec())

    def sharding(self, spec: Declared) -> Any:
        return self._sharding(_partition(self.mesh, self.rules, spec.shape, spec.axes))

    def _sharding(self, partition: PartitionSpec) -> Any:
        if self.mesh.size > 1:
            return NamedSharding(self.mesh, partition)
        # The newest JAX deprecates the class for a function that older ones lack.
        make = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
        return make(self.mesh.devices.item())

    def values_each(self, spec: Declared) -> int:
        """Count how many of an array's values one device holds."""
        split = _partition(self.mesh, self.rules, spec.shape, spec.axes)
        return math.prod(spec.shape) // math.prod(self.mesh.shape[axis] for axis in split if axis)

    def abstract(self, specs: Any, dtype: Any = np.float32) -> Any:
        """Return the shape, dtype and sharding of each declared array."""
        return jax.tree.map(lambda s: jax.ShapeDtypeStruct(s.shape, dtype, sharding=self.sharding(s)), specs)

    def abstract_like(self, state: Any, specs: Any) -> Any:
        """Place a tree that holds copies of the parameters' tree, as an optimizer's state does."""
        declared = dict(jax.tree.leaves_with_path(specs))

        def place(path: tuple, leaf: Any) -> jax.ShapeDtypeStruct:
            spec = next((declared[path[i:]] for i in range(len(path)) if path[i:] in declared), None)
            sharding = self.sharding(spec) if spec and spec.shape == leaf.shape else self.whole
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(place, state)

    def put(self, array: Any, spec: Declared) -> jax.Array:
        """Copy an array onto the devices, each device's part alone."""
        if isinstance(array, jax.Array):
            return jax.device_put(array, self.sharding(spec))
        return jax.make_array_from_callback(
            array.shape, self.sharding(spec), lambda part: np.asarray(array[part], order="C")
        )


def is_local(device: Any) -> bool:
    return device.process_index == jax.process_index()


def mesh_of(array: Any) -> AbstractMesh | None:
    """Return the mesh that a `Layout` spread this array over, if one did."""
    mesh = getattr(getattr(array, "sharding", None), "mesh", None)
    return mesh.abstract_mesh if mesh is not None and DATA in mesh.axis_names else None


def tracing_on(mesh: AbstractMesh | None) -> contextlib.AbstractContextManager:
    """Tell the functions below about the mesh. Without one they do nothing."""
    return contextlib.nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh)


def _mesh() -> AbstractMesh | None:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if DATA in mesh.auto_axes else None


def rows_per_device(rows: int) -> int:
    return -(-rows // mesh.shape[DATA]) if (mesh := _mesh()) else rows


def mesh_size() -> int:
    return mesh.size if (mesh := _mesh()) else 1


def constrain(x: Shaped[Array, "*shape"], *axes: str | None) -> Shaped[Array, "*shape"]:
    """Name an activation's first axes, so that the compiler brings weights to it and not the reverse."""
    if (mesh := _mesh()) is None:
        return x
    partition = _partition(mesh, _ACTIVATION_RULES, x.shape, axes)
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, partition))


def deal_out(x: Shaped[Array, "items *rest"]) -> Shaped[Array, "items *rest"]:
    """Give every device of the mesh some whole items."""
    if (mesh := _mesh()) is None:
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec((DATA, TENSOR))))


def on_shards(
    function: Callable[..., Array], *arguments: tuple[Any, Any], summed_over: str | None = None
) -> Array:
    """Run a kernel that the compiler cannot partition on each device's own rows and heads.

    Each argument comes with the names of its first axes: one tuple, or a tree of them. The result is split as
    the first argument is. Devices that share the axis `summed_over` each give a term of it.
    """
    trees, named = zip(*arguments, strict=True)
    if (mesh := _mesh()) is None:
        return function(*trees)

    def is_names(node: Any) -> bool:
        return isinstance(node, tuple) and all(isinstance(name, str) for name in node)

    structure: Any
    names, structure = jax.tree.flatten(list(named), is_leaf=is_names)
    arrays = map(jax.tree.leaves, structure.flatten_up_to(list(trees)))
    sizes = [pair for axes, some in zip(names, arrays) for x in some for pair in zip(axes, x.shape)]  # noqa: B905
    rules = tuple(
        (name, axis)
        for name, axis in _ACTIVATION_RULES
        if all(size % mesh.shape[axis] == 0 for other, size in sizes if other == name)
    )

    def spec(*axes: str | None) -> PartitionSpec:
        return _partition(mesh, rules, [mesh.size] * len(axes), axes)

    specs = tuple(structure.unflatten([spec(*axes) for axes in names]))
    if summed_over is None:
        return jax.shard_map(function, in_specs=specs, out_specs=specs[0], check_vma=False)(*trees)
    terms = jax.shard_map(
        lambda *own: function(*own)[None],
        in_specs=specs,
        out_specs=spec(summed_over, *names[0]),
        check_vma=False,
    )
    return terms(*trees).sum(axis=0)
