"""Values: trees of tensors, how they are described and packed, and how results are made."""
