"""Text in and out: files, chat templates, token ids, streaming and stop strings."""
