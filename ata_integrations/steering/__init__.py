"""What to mask and when: settings, head profiles, masks and trackers."""
