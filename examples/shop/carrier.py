"""Stands in for a carrier's HTTP API: python carrier.py [PORT]"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PARCELS = {"/parcels/P-77": {"stage": "on_the_road", "depot": "D-12"}}


class Carrier(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != "Bearer example-token-41":
            status, body = 401, {"message": "Unknown token."}
        else:
            status, body = (200, PARCELS[self.path]) if self.path in PARCELS else (404, {"message": "No such parcel."})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 7311), Carrier).serve_forever()
