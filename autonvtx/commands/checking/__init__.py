"""What `autonvtx check` needs to try rules on the code that is installed."""
