"""What answers a request, behind one protocol."""
