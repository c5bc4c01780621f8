"""Communicators: the public calls, and the one path that all of them take."""
