"""Stores a document and asks about it, with gRPC alone: python ask.py [HOST:PORT]

The stubs are what protoc makes of proto/msa/v1/api.proto. Your own project can generate them instead.
"""

import os
import sys

import grpc

from msa_core.proto import api_pb2, api_pb2_grpc

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
key = os.environ.get("MSA_API_KEY")
metadata = [("authorization", f"Bearer {key}")] if key else []

with grpc.insecure_channel(address) as channel:
    # PutDocuments takes a stream of messages, and returns once questions can find the documents.
    document = api_pb2.Document(id="tarn", text="Orla Venn built the Tarn bridge.")
    messages = [api_pb2.PutDocumentsRequest(bank="bridges", documents=[document])]
    api_pb2_grpc.DocumentServiceStub(channel).PutDocuments(iter(messages), metadata=metadata)

    # Ask streams events. The last one is the whole answer.
    request = api_pb2.AskRequest(bank="bridges", question="Who built the Tarn bridge?")
    for event in api_pb2_grpc.InferenceServiceStub(channel).Ask(request, metadata=metadata):
        print(event.text, end="", flush=True)
    print("\nSources:", ", ".join(citation.id for citation in event.answer.citations))
