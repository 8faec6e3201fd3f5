"""Importing Ultralytics so that it stays off the network, installs nothing and leaves the process as it was."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from surefoot.core.errors import import_extra
from surefoot.core.process import keeping_generators, library_call

# The library reads these once, as it is imported. Without the first it probes the network and sends usage data.
_SWITCHES = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}


@library_call()
@keeping_generators()  # which also makes threads take turns
def import_library() -> Any:
    """Return the library's module that builds networks. If the caller has imported it already, nothing is changed."""
    with ExitStack() as stack:
        if "ultralytics" not in sys.modules:
            stack.enter_context(_undoing_its_changes())
            os.environ.update(_SWITCHES)
        return import_extra("ultralytics.nn.tasks", "yolo")


@contextmanager
def _undoing_its_changes() -> Iterator[None]:
    """Silence the import, and undo it where it sets variables, patches functions and changes how arrays print."""
    environment, silenced = dict(os.environ), logging.root.manager.disable
    patched, printing = (torch.save, Image.open), vars(torch._tensor_str.PRINT_OPTS).copy()
    opencv = sys.modules.get("cv2")
    threads = opencv and opencv.getNumThreads()
    logging.disable(logging.WARNING)
    try:
        with np.printoptions():
            yield
    finally:
        logging.disable(silenced)
        torch.save, Image.open = patched
        vars(torch._tensor_str.PRINT_OPTS).update(printing)
        if "cv2" in sys.modules:
            sys.modules["cv2"].setNumThreads(-1 if threads is None else threads)  # -1 is OpenCV's own default
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
