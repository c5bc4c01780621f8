"""How ranks watch each other, so that an error can name the rank, the call and the line."""
