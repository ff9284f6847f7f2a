"""Training transformers models with our routers."""
