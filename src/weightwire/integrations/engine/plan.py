"""What one rank needs of a version, and where each part of it belongs."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from torch import Tensor

from weightwire.integrations.engine.blueprint import Blueprint
from weightwire.integrations.engine.places import Part, Place
from weightwire.integrations.engine.probes import Catalog
from weightwire.memory.shard import Shard

Copy = tuple[str, Place, tuple[int, ...]]  # A name, a view of it, the target's shape.


@dataclass(eq=False)
class Plan:
    catalog: Catalog
    direct: dict[str, list[Part]] = field(default_factory=dict)
    """Names that the loader only slices and copies. Their bytes go straight into place."""
    streamed: set[str] = field(default_factory=set)
    """Names that it computes with. It gets those whole."""
    indirect: set[int] = field(default_factory=set)
    """The blocks that only the loader itself can fill."""
    written: dict[str, set[Place]] = field(default_factory=dict)
    computed: set[str] = field(default_factory=set)
    """Those of `streamed` whose values are not simply copied."""
    altered: set[int] = field(default_factory=set)
    """The blocks that the loader writes in other ways than by copying a name."""
    side_effects: set[int] = field(default_factory=set)
    """The storages that it writes and that are not blocks, such as a derived buffer's."""
    copies: set[Copy] | None = None
    """All that it copied, if the trace had to guess a value. The replay must then do the same."""
    out_of_reach: str = ""
    """A parameter that it reaches by a way that cannot be led to new memory."""
    zeroed: list[Place] = field(default_factory=list)
    replays: bool = False
    """Whether the loader must run, for its side effects or for `streamed`."""
    failure: str = ""
    """What stopped the trace. Every name is then streamed, and nothing is known of `written`."""
    result: object = None

    @property
    def used(self) -> set[str]:
        return self.direct.keys() | self.streamed

    @cached_property
    def covered(self) -> Counter[int]:
        """The bytes of each block that the version fills."""
        covered = Counter[int]()
        for place in set(chain.from_iterable(self.written.values())):
            covered[place.block] += place.nbytes
        return covered

    def views(self, blocks: Mapping[int, Tensor], names: Collection[str]) -> dict[str, list[Shard]]:
        """Those of these direct names whose blocks are all there, as a pull takes them."""
        return {
            name: list(self._shards(name, parts, blocks))
            for name, parts in self.direct.items()
            if name in names and all(part.place.block in blocks for part in parts)
        }

    def prepare(self, blueprint: Blueprint, blocks: Mapping[int, Tensor]) -> None:
        """Give whatever the version does not fill the values that it has at a cold start."""
        for number, memory in blocks.items():
            built, covered = blueprint.blocks[number], self.covered[number]
            if covered < built.nbytes and (covered or built.initial is not None):
                blueprint.initialise(number, memory, is_loaded=True)
        self.zero_padding(blocks)

    def zero_padding(self, blocks: Mapping[int, Tensor]) -> None:
        for place in self.zeroed:
            if place.block in blocks and place.block not in self.indirect:
                place.over(blocks[place.block]).zero_()

    def _shards(
        self, name: str, parts: Iterable[Part], blocks: Mapping[int, Tensor]
    ) -> Iterator[Shard]:
        for place, corner in parts:
            yield Shard(place.over(blocks[place.block]), corner, self.catalog[name][0])
