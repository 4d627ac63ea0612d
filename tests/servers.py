"""Temporary HTTP servers on the loopback interface."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve(handler):
    """Run a server with this `handler` class on a free port, and yield its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def build_completion(content, finish_reason="stop", **message):
    """Return the body of a chat completion with one choice."""
    return {
        "choices": [{"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}]
    }


@contextmanager
def chat_server(respond):
    """Run an OpenAI-compatible endpoint, and yield its base URL and the list of requests that it receives.

    `respond(body)` returns the reply's text, the body of a completion, or a pair of an HTTP status and a body.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append({"body": body, "headers": {name.lower(): value for name, value in self.headers.items()}})
            reply = respond(body)
            if isinstance(reply, str):
                reply = build_completion(reply)
            status, reply_body = reply if isinstance(reply, tuple) else (200, reply)
            content = json.dumps(reply_body).encode()
            with suppress(ConnectionError):  # the client may have timed out
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", len(content))
                self.send_header("retry-after-ms", 1)
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    with serve(Handler) as address:
        yield f"{address}/v1", requests
