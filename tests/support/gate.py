"""Holds a whole swarm in mid-transfer, with no timing: its source keeps the later blocks back."""

import threading
import time

import numpy as np

from weightwire.protocol.peer_pb2 import Progress, Reply
from weightwire.transfer.serving.session import Session


class Gate:
    """Until it is opened, a holding of this process says "not yet" to all but its first blocks."""

    def __init__(self, monkeypatch, holding, share=0.5):
        self._opened = threading.Event()
        self.open = self._opened.set
        offer, read, link = holding._offer, Session._read, threading.Lock()
        limit = share * len(offer.memory.manifest.blocks)

        def gated(session, selection, request):
            blocks = np.r_[session._blocks_under(selection)]
            if session.offer is offer and blocks.max() >= limit and not self._opened.wait(0.05):
                waiting = Progress(line=offer.progress().line, receiving=True)
                return session.channel.send(Reply(not_yet=waiting))
            rate = session.context.settings.max_upload_rate
            if session.offer is offer and rate and session.transport.one_sided:
                with link:  # The setting stands for a slow link, but limits only TCP.
                    time.sleep(offer.memory.manifest.blocks.length[blocks].sum() / rate)
            read(session, selection, request)

        monkeypatch.setattr(Session, "_read", gated)
