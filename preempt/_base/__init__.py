"""Small helpers and plain values that every other package uses."""
