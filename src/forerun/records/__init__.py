"""Files of records: tables, JSON and plain text, as people save them."""
