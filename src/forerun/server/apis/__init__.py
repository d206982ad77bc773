"""A module for each protocol, with its `APIS`. `blocks` and `choices` have what two share."""
