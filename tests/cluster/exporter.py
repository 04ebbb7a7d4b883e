"""Stands in for the dcgm-exporter of every node of the test cluster, each at `URL/NODE`."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.cluster.rig import NODES


class Exporter:
    def __init__(self, faulty=()):
        self.faulty = set(faulty)  # UUIDs

    def __enter__(self):
        exporter = self

        class Metrics(BaseHTTPRequestHandler):
            def do_GET(self):
                page = exporter._page(self.path.removeprefix("/"))
                self.send_response(200)
                self.send_header("content-length", str(len(page)))
                self.end_headers()
                self.wfile.write(page)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Metrics)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _page(self, node):
        uuids = (f"GPU-{node}-{index}" for index in range(NODES[node]))
        return "".join(
            f'DCGM_FI_DEV_ROW_REMAP_FAILURE{{gpu="{index}",UUID="{uuid}"}} {int(uuid in self.faulty)}\n'
            for index, uuid in enumerate(uuids)
        ).encode()
