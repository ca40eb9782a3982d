"""Python runs this as it starts, in each process that a test launches.

Importing torch and its kin makes a million objects that never die. Searching them for garbage, again and
again during the imports and once more at the exit, takes a third of such a process's life.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
