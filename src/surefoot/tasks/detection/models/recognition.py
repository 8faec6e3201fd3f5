from surefoot.tasks.detection.models.opening import is_detector as is_detector
