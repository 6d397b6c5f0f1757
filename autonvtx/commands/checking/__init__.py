"""What `autonvtx check` needs to try rules on the code that is installed.

Rules come in, and are matched in a separate process that imports their modules. Out goes a verdict
for each: what it resolves to, or why nothing and what was probably meant.
"""
