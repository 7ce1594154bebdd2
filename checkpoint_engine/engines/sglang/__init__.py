"""SGLang: the client that a rank uses, and the loader that its own hook reaches in each worker."""
