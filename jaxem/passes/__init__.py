"""One pass over the data: in blocks, in batches, and across devices."""
