"""Copying recent words, on top of any head. Private: `head.copy_window` turns it on."""
