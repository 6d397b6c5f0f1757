"""Where ranges go, and what a window starts and stops."""
