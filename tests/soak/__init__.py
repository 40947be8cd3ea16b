"""Eight workers under random faults, with every value accounted for: `scripts/soak`."""
