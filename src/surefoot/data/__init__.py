"""Reading files into images, targets and class names, and dividing them into splits and batches."""
