"""What a chat model's replies hold besides text: reasoning, and calls to tools."""
