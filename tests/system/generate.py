"""Streams one answer with a client that is generated from the .proto file, and prints its token ids as JSON.

Usage: generate.py ADDRESS REQUEST, where REQUEST is a GenerateRequest in JSON. Run it in the repository's root.
"""

import json
import sys

import grpc
from google.protobuf import json_format  # type: ignore[import-untyped]


def main(address: str, request_json: str) -> None:
    sys.path.append("proto")
    messages, services = grpc.protos_and_services("terrace/v1/inference.proto")
    request = json_format.Parse(request_json, messages.GenerateRequest())
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        for response in services.InferenceStub(channel).Generate(request):
            print(json.dumps({"tokens": [{"id": token.id} for token in response.tokens]}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
