"""Serves clients: parse, authenticate, estimate, admit, route, relay, settle.

Private: no name in this package is kept stable between releases.
"""

from gateway import compiled

compiled.prefer()
