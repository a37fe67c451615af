"""From a scheduled Fusion to the kernel IR."""
