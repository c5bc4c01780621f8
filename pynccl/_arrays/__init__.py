"""`Array`, and the arrays of other libraries, which are known by their protocols alone."""
