"""All that differs between classification, multi-label classification, segmentation and detection."""
