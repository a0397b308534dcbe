"""An OTLP/HTTP receiver on loopback, which decodes the protobuf that it is sent."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def _plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path != "/v1/traces":
            self.send_error(404)
            return
        self.server.bodies.append(body)
        self.server.answering.wait()
        with suppress(ConnectionError):
            self.send_response(200)
            self.end_headers()

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = []
        self.answering = threading.Event()
        """While it is clear, every export hangs."""
        self.answering.set()

    def spans(self, request_id):
        """In the order of their starts."""
        found = [
            SimpleNamespace(
                name=span.name,
                service=_plain(batch.resource.attributes)["service.name"],
                instance=_plain(batch.resource.attributes).get("service.instance.id"),
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start=span.start_time_unix_nano,
                end=span.end_time_unix_nano,
                error=span.status.message if span.status.code == 2 else None,
                facts={k.removeprefix("kvrelay."): v for k, v in _plain(span.attributes).items()},
            )
            for body in list(self.bodies)
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in batch.scope_spans
            for span in scope.spans
        ]
        ours = [span for span in found if span.facts["request_id"] == request_id]
        return sorted(ours, key=lambda span: span.start)


@contextmanager
def collector():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.answering.set()
            server.shutdown()
