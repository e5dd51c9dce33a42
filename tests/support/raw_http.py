"""HTTP over a bare socket, for clients that leave, stall or never read."""

import json
import socket
from urllib.parse import urlsplit


def connect(url):
    address = urlsplit(url)
    return socket.create_connection((address.hostname, address.port), timeout=60)


def request_bytes(path, body, api_key):
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {api_key}\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content


def post(url, path, body, api_key):
    """Sends a request and returns its socket, with nothing read."""
    connection = connect(url)
    connection.sendall(request_bytes(path, body, api_key))
    return connection


def read_until_closed(connection):
    received = b""
    try:
        while more := connection.recv(65536):
            received += more
    except ConnectionResetError:
        pass
    return received
