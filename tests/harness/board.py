"""How the processes of a test talk to each other, and to pytest."""

import os
import pickle
import time


class Board:
    """Named values in a folder: a way to talk that works when the communicator does not."""

    def __init__(self, folder):
        self.folder = folder

    def post(self, name, value=None):
        draft = self.folder / f"{name}.draft-{os.getpid()}"
        draft.write_bytes(pickle.dumps(value))
        draft.rename(self.folder / name)

    def has(self, name):
        return (self.folder / name).exists()

    def read(self, name, pause=0.003):
        while not self.has(name):
            time.sleep(pause)
        return pickle.loads((self.folder / name).read_bytes())
