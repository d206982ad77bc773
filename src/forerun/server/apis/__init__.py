"""One module for each protocol, with its `APIS`. Each only translates requests and parts."""
