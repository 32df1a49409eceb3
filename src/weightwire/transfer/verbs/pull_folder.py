"""A pull into a folder. Its files get their names only after the last has been checked."""

from contextlib import nullcontext

from weightwire.errors import NotFound, Unauthorized
from weightwire.layout.catalog import needs_of
from weightwire.layout.ledger import Ledger
from weightwire.memory.digests import XXH3
from weightwire.protocol.names import show
from weightwire.storage.reading.listing import INDEX, require_indexed_files
from weightwire.transfer.contents import claims
from weightwire.transfer.contents.folder import Folder
from weightwire.transfer.origins.storage_source import is_in_storage
from weightwire.transfer.reading.fill import Fill
from weightwire.transfer.reading.lanes import read_missing
from weightwire.transfer.results import failing_loudly
from weightwire.transfer.serving.offer import Offer
from weightwire.transfer.verbs.pull_job import PullJob


class FolderPull(PullJob):
    def run(self, folder: Folder) -> tuple[Fill, Offer | None]:
        """The lock comes before the seat, or its holder might follow one who waits for it."""
        node, sources, destination = self._node, self._sources, folder.destination
        timeout = self._options.timeout
        serve = self._will_serve()
        with (
            destination.locked(node.settings.name, timeout),
            node.relaying(sources.relay) if serve else nullcontext(),
        ):
            self._clock.switch("planning")
            fill = self._plan(folder, serve)
            sources.cover(fill.ledger)
            sources.relay.accepted.set()
            sources.began_writing = True
            with failing_loudly(lambda: False, plainly=(Unauthorized, NotFound)):
                read_missing(fill, sources, is_main=True)
                self._require_unspoiled()
                with self._clock.during("digests"):
                    destination.require_hashes()
            sources.close()
            name, catalog = sources.record.name, fill.needs.catalog
            if is_in_storage(sources.record) and INDEX in fill.memory.manifest.row_of:
                require_indexed_files(repr(name.model), catalog.row_of, destination.read)
            self._clock.switch("publication")
            claims.release_offers_of_files(
                destination.replaced, destination.held if serve else set(), timeout
            )
            self._clock.switch("apply")
            destination.install()
            if folder.sweeps:
                destination.sweep(name.model, catalog, folder.choice)
            folder.on_install()
            if self._offer is not None:
                self._offer.on_release = folder.on_release
            return fill, self._announce(fill) if serve else None

    def _plan(self, folder: Folder, serve: bool) -> Fill:
        sources, me, where = self._sources, self._sources.roster.me, show(self._sources.record.name)
        catalog = folder.catalog
        if catalog is not None:
            wanted = folder.choice.of(catalog, where)
            self._node.remember_manifest(wanted)
            me.nbytes, me.manifest = wanted.nbytes, b"" if wanted == catalog else wanted.digest
        else:
            me.nbytes = sources.record.nbytes
            me.manifest = ascii(tuple(folder.choice)).encode() if any(folder.choice) else b""
        if serve:
            me.MergeFrom(self._node.way_in(None, to_relay=True))
        sources.join(XXH3, set())
        if catalog is None:
            wanted = folder.choice.of(catalog := sources.catalog(None), where)
            sources.roster.note_size(wanted.nbytes)
        with self._clock.during("staging"):
            folder.make_room(dict(zip(wanted.names, wanted.own_bytes.tolist(), strict=True)))
            content = sources.record.content
            memory, blocks, digests = folder.destination.open(wanted, content, digest_all=serve)
        fill = Fill(memory, self._node.pool)
        fill.keeps_digests, fill.on_digests = True, folder.destination.note
        fill.want(Ledger(needs_of(wanted, catalog, False, False)))
        fill.keep(blocks, digests)
        if serve:
            self._admit_followers(fill, catalog)
        return fill
