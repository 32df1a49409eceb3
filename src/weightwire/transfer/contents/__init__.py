"""What a verb serves or fills in this process: the caller's tensors, a folder, or a snapshot."""
