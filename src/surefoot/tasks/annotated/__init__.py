"""What sets of boxes and sets of masks have in common: COCO's file, VOC's lists, and the images that they name."""
