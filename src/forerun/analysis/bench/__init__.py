"""`forerun bench`: speculative against plain decoding, and the cost of a pass."""
