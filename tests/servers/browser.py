"""Stands in for the user's browser at a sign-in: it follows the redirects, on loopback alone."""

import sys
import urllib.request
from urllib.parse import urlsplit


class OnLoopback(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request, file, code, message, headers, url):
        assert urlsplit(url).hostname in ("127.0.0.1", "localhost")
        return super().redirect_request(request, file, code, message, headers, url)


urllib.request.build_opener(urllib.request.ProxyHandler({}), OnLoopback).open(sys.argv[1], timeout=20)
