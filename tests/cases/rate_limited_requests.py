"""Healthy: the main thread completes one request a second, to stay within a rate limit.

python rate_limited_requests.py serve &      # the outside service, first
"""

import http.server
import os
import sys
import time
import urllib.request

LULL = float(os.environ.get("LULL", "25"))
PORT = int(os.environ.get("PORT", "29753"))


class Service(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"1.0")

    def log_message(self, *_):
        pass


if sys.argv[1:] == ["serve"]:
    http.server.ThreadingHTTPServer(("127.0.0.1", PORT), Service).serve_forever()

import torch.distributed as dist


def score(_=None):
    return urllib.request.urlopen(f"http://127.0.0.1:{PORT}/").read()


dist.init_process_group("gloo")
for _ in range(int(LULL)):
    score()
    time.sleep(1)
dist.barrier()
if dist.get_rank() == 0:
    print("finished")
dist.destroy_process_group()
