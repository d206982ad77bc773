"""The HTTP application, on one machine or on Ray Serve."""
