"""Requests to an OpenAI-compatible server."""

import json
import urllib.request
from http.client import HTTPResponse
from typing import Any


def post_completion(url: str, body: dict[str, Any], route: str = "/v1/completions") -> HTTPResponse:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url + route, json.dumps(body).encode(), headers)
    return urllib.request.urlopen(request, timeout=600)
