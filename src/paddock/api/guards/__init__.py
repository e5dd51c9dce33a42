"""What stands between a socket and the routes.

All of it is plain ASGI: Starlette's `BaseHTTPMiddleware` would hide disconnects from the routes.
"""
