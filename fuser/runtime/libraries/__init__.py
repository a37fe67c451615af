"""The libraries whose arrays a Program takes and returns."""
