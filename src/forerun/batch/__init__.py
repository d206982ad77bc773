"""`forerun batch`: a file of records in, a file of replies out."""
