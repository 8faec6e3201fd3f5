"""All that differs between classification, segmentation and detection."""
