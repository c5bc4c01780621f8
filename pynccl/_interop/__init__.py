"""The array protocols of other libraries, one module each. No library is ever imported."""
