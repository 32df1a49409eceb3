"""The imitation of the Hub, on a strange host, with one model and a proxy that notes its use."""

import http.client
import json
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.front import Front, reply
from tests.support.hub import Hub


class Proxy(Front):
    """It leads to these servers and nowhere else, but notes every place that is asked for."""

    def __init__(self, urls):
        super().__init__("")
        self.allowed, self.asked = {urlsplit(url).netloc for url in urls}, set()

    @contextmanager
    def answer(self, request):
        url = urlsplit(request.target)
        self.asked.add(url.netloc or request.target)
        if url.netloc not in self.allowed:
            yield reply(403)
            return
        with closing(http.client.HTTPConnection(url.netloc, timeout=60)) as upstream:
            target = url._replace(scheme="", netloc="").geturl()
            upstream.request(request.method, target, headers=dict(request.headers))
            with upstream.getresponse() as response:
                yield response.status, response.getheaders(), response


if __name__ == "__main__":
    checkpoint, Front.host = sys.argv[1:]
    hub = Hub()
    proxy = Proxy([hub.url, hub.front.url])
    hub.push(Path(checkpoint))
    print(json.dumps({"hub": hub.url, "cdn": hub.front.url, "proxy": proxy.url}), flush=True)
    if sys.stdin.read():
        print(json.dumps(sorted(f"http://{place}" for place in proxy.asked)))
