"""Files to documents to token batches."""
