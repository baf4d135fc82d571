"""The processes of `jax.distributed`, each with data of its own. They exchange small results."""

import pickle
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxem.support.errors import DataError, ModelError

T = TypeVar("T")


@dataclass(frozen=True)
class Cluster:
    """Without a mesh, or with one of this process's devices, it is this process alone."""

    mesh: jax.sharding.Mesh | None = None

    @property
    def size(self) -> int:
        return len({device.process_index for device in self.mesh.devices.flat}) if self.mesh else 1

    @property
    def rank(self) -> int:
        return jax.process_index() if self.size > 1 else 0

    @property
    def local_mesh(self) -> jax.sharding.Mesh | None:
        return self.mesh and self.mesh.local_mesh

    def gathered(self, own: T) -> list[T]:
        """The value of each process, in order. They must all ask."""
        if self.size == 1:
            return [own]
        if self.size != jax.process_count():
            raise ValueError("The mesh must hold devices of all the processes, or of only one.")
        message = np.frombuffer(pickle.dumps(own), np.uint8)
        longest = multihost_utils.process_allgather(np.int32(len(message))).max()
        # Each length is compiled for, so there are few. Unpickling ignores the padding.
        message = np.pad(message, (0, 2 ** int(longest).bit_length() - len(message)))
        return [pickle.loads(each.tobytes()) for each in multihost_utils.process_allgather(message)]

    def of_each(self, job: Callable[[], T]) -> list[T]:
        """The job's result in each process. A refusal is raised in all, so that none waits."""
        if self.size == 1:
            return [job()]
        try:
            own: Any = job()
        except (DataError, ModelError) as refusal:
            own = type(refusal)(f"In process {self.rank}: {refusal}")
        results = self.gathered(own)
        for refusal_ in (each for each in results if isinstance(each, DataError | ModelError)):
            raise refusal_
        return results

    def agreed(self, own: T) -> T:
        """The value of the first process, for what each has judged by its own rows."""
        return self.gathered(own)[0]


def checksum(array: Any) -> Any:
    return array.shape, zlib.crc32(np.ascontiguousarray(array).data)
