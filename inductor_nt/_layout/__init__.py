"""Where sequences lie among the rows of a tensor, and which dtypes those rows may have."""
