"""One trace through Tidegate and through other routers, over sockets."""
