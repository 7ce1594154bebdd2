"""One rank's server, driven over HTTP. It needs the `service` extra."""
