"""The stages from a step to a batch, bound to one source. It has no position."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from jaxbatch.device.placement import Placement
from jaxbatch.device.transfer import Delivery, Transform
from jaxbatch.errors import DataError
from jaxbatch.loader.agreement import agree
from jaxbatch.plan.orders import Balanced, make_order
from jaxbatch.plan.schedule import Schedule
from jaxbatch.plan.shapes import make_sizing
from jaxbatch.read.collation import Collator
from jaxbatch.read.reader import Reader
from jaxbatch.read.schema import Layout
from jaxbatch.sources.coercion import SourceLike, as_source
from jaxbatch.sources.fingerprints import fingerprint_of, sample_of
from jaxbatch.sources.probing import first_results, probe_rows
from jaxbatch.sources.protocol import Source


class Pipeline:
    """Takes the loader's arguments, with `mask` for `on_error`."""

    def __init__(
        self,
        source: SourceLike,
        batch_size: int,
        seed: int,
        order: str | Balanced,
        drop_last: bool,
        transform: Transform,
        sharding: Any,
        mask: bool,
        **sizes: Any,
    ) -> None:
        self.batch_size, self.seed = batch_size, seed
        self.placement = Placement(sharding, batch_size, mask)
        with self.together():
            self.source = source = as_source(source)
            if not mask:
                _raise_known_faults(source)
            self.layout = layout = Layout(source)
            self.sizing = sizing = make_sizing(source, **sizes)
            rows = make_order(order, source, seed)
            self.schedule = Schedule(rows, sizing, len(source), batch_size, seed, drop_last)
            self.collator = collator = Collator(source, layout, sizing)
            if sizing.widths:  # or a fault in every row's length could be masked
                first_results(collator.read_one, probe_rows(len(source)))
        self.reader = Reader(self.schedule, collator, self.placement.slots, mask)
        self.delivery = Delivery(layout, sizing, collator.added, self.placement, transform)

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        """The data and the settings that decide the batches."""
        data = {"data": fingerprint_of(self.source.description), "sample": sample_of(self.source)}
        fills = {name: str(fill) for name, fill in self.layout.fills.items() if fill}
        return self.schedule.settings() | data | ({"fill": fills} if fills else {})

    @contextlib.contextmanager
    def together(self) -> Iterator[dict[str, Any]]:
        """Makes all processes fail if the block does in one, so that none is left waiting.

        They also fail if they differ in their fingerprints, or in the facts that the block adds.
        """
        mesh = self.placement.mesh
        facts: dict[str, Any] = {}
        try:
            yield facts
            if mesh is not None:
                facts |= self.fingerprint | {"fields": str(self.layout)}
                facts["copies are reconciled"] = self.placement.reconciles
        except Exception as error:
            if mesh is not None:
                agree(mesh, {"error": f"{type(error).__name__}: {error}"})
            raise
        if mesh is not None:
            agree(mesh, facts)


def _raise_known_faults(source: Source) -> None:
    if faults := source.description.faults:
        others = f"source.faults lists all {len(faults):,} bad rows. " if len(faults) > 1 else ""
        raise DataError(
            f'{faults[min(faults)]} {others}With on_error="mask", bad rows are skipped.'
        )
