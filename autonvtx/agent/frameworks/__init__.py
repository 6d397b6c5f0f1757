"""The little about frameworks that rule packs cannot say."""
