"""Readers, one model of ranges, its analysis, and the formats that show it."""
