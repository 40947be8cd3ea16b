"""Objects of any class but dict, list and tuple. Each travels as a plain tree, never by pickle."""
