"""The closing account: what a run did, and what it did not."""
