"""`time_steps.py` in a multiprocessing child, where an engine runs and looks for a trainer."""

import multiprocessing
import sys

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    child = context.Process(target=exec, args=("import time_steps",))
    child.start()
    child.join()
    sys.exit(child.exitcode)
