"""TLS that a busy main thread can't slow down."""

from objds.store.tls.context import TlsContext

__all__ = ["TlsContext"]
