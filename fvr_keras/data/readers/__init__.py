"""One reader per kind of data source. `dispatch` selects among them."""
