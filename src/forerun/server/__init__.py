"""The OpenAI-compatible HTTP application, on one machine or on Ray Serve."""
