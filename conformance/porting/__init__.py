"""What a port and its source have in common under other names and layouts: weights, stages and logits."""
