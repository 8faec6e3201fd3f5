from pathlib import Path

import torch

from surefoot.data.spool import Spool


def test_tensors_come_back_as_they_lay_and_apart_from_the_file(tmp_path):
    maps, spool = torch.randn(3, 4, 80, 80), Spool(tmp_path)
    given = [maps, maps.contiguous(memory_format=torch.channels_last), maps.movedim(0, 2), maps[0, 0], maps.double()]
    given.append(torch.randn(4, 512, 512).movedim(0, 2))
    given += [maps[0, 0, :3, :5].T.bfloat16(), maps[0, 0] > 0, torch.tensor(3), torch.zeros(0, 2)]
    for key, tensor in enumerate(given):
        spool.put(key, {"tensor": tensor, "after": key})
    for key, tensor in enumerate(given):
        spool.get(key)["tensor"].zero_()
        found = spool.get(key)
        assert found["after"] == key and found["tensor"].equal(tensor) and found["tensor"].stride() == tensor.stride()


def test_many_small_tensors_hold_no_files_open(tmp_path):
    spool = Spool(tmp_path)
    spool.put(0, torch.ones(1 << 16))
    before = len(list(Path("/dev/fd").iterdir()))
    held = [spool.get(0) for _ in range(50)]
    assert len(list(Path("/dev/fd").iterdir())) <= before and held[-1].all()
