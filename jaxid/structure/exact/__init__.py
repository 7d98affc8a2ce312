"""The tests on a behaviour: its rank, its other solutions, and copies of it by another model."""
