"""Ways to make a bad file out of a good one."""

import os


class Trap:
    """Makes a folder if its pickle is ever run."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def damaged(data, generator):
    """A few bytes changed, dropped or repeated, mostly near the ends, where the structure is."""
    data = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        at = min(int(generator.expovariate(1 / 600)), len(data) - 1)
        at = generator.choice([at, len(data) - 1 - at, generator.randrange(len(data))])
        size = generator.choice([1, 1, 1, 4, 30])
        data[at : at + size] = generator.choice(
            [generator.randbytes(size), b"\xff" * size, data[at : at + size] * 2, b"0"]
        )
    return bytes(data)
