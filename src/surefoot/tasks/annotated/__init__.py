"""What sets of boxes and sets of masks share: COCO's file, VOC's lists, and finding the images that they name."""
