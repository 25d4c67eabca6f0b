"""torch's private names, the differences between its releases, and this rank's device."""
