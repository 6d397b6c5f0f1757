"""One file for each verb of the command line.

Arguments come in through `main`. Each verb calls the packages that do the work, prints the result
and gives an exit status.
"""
