"""What moves and reduces bytes between ranks. An engine sees addresses, never an array."""
