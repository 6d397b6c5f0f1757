"""Small things that every other package may import. Standard library only."""
