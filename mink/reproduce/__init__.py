"""Planning and running the rows of the paper's tables. None of it is public."""
