"""The second level of the cache: from a whole model to its plan, so that a warm start runs no pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xxhash

from tensorweld.flags import Flags
from tensorweld.frontends.protocol import Model
from tensorweld.ir import records
from tensorweld.ir.build_info import BuildInfo, TensorInfo
from tensorweld.ir.plan import Footprint, Launch, Place, Plan, Preload, Step, TensorType, Wait
from tensorweld.ir.shapes import Guard
from tensorweld.ir.target import Target
from tensorweld.link.options import LinkOptions
from tensorweld.link.weights import Recipe
from tensorweld.pipeline import Linkable
from tensorweld.report.kernels import KernelReport
from tensorweld.runtime.cache import KernelCache, source_digest
from tensorweld.tune.repository import Repository

# An entry holds the constants that are no initializers. With more, reading it would take longer than the passes.
_MOST_EMBEDDED_BYTES = 4 << 20


@dataclass(frozen=True)
class _Entry:
    """`objects` are names in the kernel cache. A source is an initializer's name, or the bytes of another constant."""

    plan: Plan
    objects: tuple[str, ...]
    recipe: Recipe
    sources: tuple[str | bytes | None, ...]
    kernels: tuple[KernelReport, ...]
    explanation: str


_CLASSES = (
    _Entry,
    Plan,
    TensorType,
    Guard,
    Step,
    Launch,
    Place,
    Wait,
    Footprint,
    Preload,
    Recipe,
    KernelReport,
    BuildInfo,
    TensorInfo,
)


def is_cacheable(flags: Flags) -> bool:
    """A dump and the tuner need the passes to run, and so do the warnings of names that match nothing."""
    has_names = any(value for value in vars(flags).values() if isinstance(value, tuple))
    return not (flags.dump_as_text or flags.online_tuning or has_names)


class ModelCache:
    """The entry for one model, compiled in one way."""

    def __init__(
        self,
        model: Model,
        inputs: Sequence[TensorType],
        flags: Flags,
        options: LinkOptions,
        target: Target,
        repository: Repository,
    ) -> None:
        tuned = sorted(repository.knobs.items())
        # In print, a size named "4" would pass for the number.
        types = [(each, records.dumps(each.shape)) for each in inputs]
        key = (
            model.digest(),
            types,
            replace(flags, repository_path=""),
            options,
            target,
            tuned,
            source_digest(),
        )
        self._name = f"Model_{xxhash.xxh3_128_hexdigest(ascii(key).encode())}"
        self._model, self._store = model, KernelCache(counted=False, folder="models")

    def load(self) -> Linkable | None:
        if (text := self._store.load(self._name)) is None:
            return None
        entry: _Entry = records.loads(text, _CLASSES)
        if (code := KernelCache().load_all(entry.objects)) is None:
            return None
        readers = self._model.readers
        sources = [
            readers[source]
            if isinstance(source, str)
            else None
            if source is None
            else partial(np.frombuffer, source, np.uint8)
            for source in entry.sources
        ]
        return Linkable(entry.plan, code, entry.recipe, sources, entry.kernels, entry.explanation)

    def store(self, linkable: Linkable) -> None:
        names = {read: name for name, read in self._model.readers.items()}
        pairs = zip(linkable.recipe.blocks, linkable.sources, strict=True)
        if sum(size for size, read in pairs if read is not None and read not in names) > _MOST_EMBEDDED_BYTES:
            return
        sources = tuple(None if read is None else names.get(read) or read().tobytes() for read in linkable.sources)
        entry = _Entry(
            linkable.plan, tuple(linkable.code), linkable.recipe, sources, linkable.kernels, linkable.explanation
        )
        self._store.store(self._name, records.dumps(entry), self._model.name, {})
