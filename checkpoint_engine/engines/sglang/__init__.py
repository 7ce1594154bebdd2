"""SGLang: the client that a rank uses."""
