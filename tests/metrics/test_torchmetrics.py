"""A Scorer in a torchmetrics MetricCollection, in Lightning, and across processes."""

import json
import pickle
import subprocess
import sys

import pytest
import torch
from sklearn import metrics as sk
from synthetic import logits_and_labels
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.functional.classification import multiclass_calibration_error

import surefoot

LOGITS, LABELS = logits_and_labels(120, sharpness=2)
BATCHES = list(zip(LOGITS.split(50), LABELS.split(50), strict=True))


def expected(rows=slice(None), bins=15):
    probs, labels = LOGITS[rows].double().softmax(1), LABELS[rows]
    ece = multiclass_calibration_error(probs, labels, 5, n_bins=bins).item()
    return {"ece": ece, "nll": sk.log_loss(labels, probs, labels=range(5))}


def plain(values, names=("ece", "nll"), prefix=""):
    return pytest.approx({name: values[prefix + name].item() for name in names}, abs=1e-5)


def test_a_collection_updates_computes_clones_and_resets():
    collection = MetricCollection([surefoot.Scorer(), MulticlassAccuracy(5, average="micro")], prefix="val_").to("cpu")
    assert plain(collection(*BATCHES[0]), prefix="val_") == expected(slice(50))
    clone = collection.clone(prefix="test_")
    collection.update(*BATCHES[1])
    collection.update(preds=BATCHES[2][0], target=BATCHES[2][1])
    found = pickle.loads(pickle.dumps(collection)).half().compute()
    assert plain(found, prefix="val_") == expected()
    assert found["val_accuracy"] == pytest.approx(found["val_MulticlassAccuracy"])
    assert plain(clone.compute(), prefix="test_") == expected(slice(50))
    collection.reset()
    collection.update(*BATCHES[1])
    assert plain(collection.compute(), prefix="val_") == expected(slice(50, 100))
    assert not collection.state_dict()


def test_scorers_share_their_state_only_where_asked():
    apart = MetricCollection({"a": surefoot.Scorer(3, "ece"), "b": surefoot.Scorer(15, "ece")})
    shared = MetricCollection({"a": surefoot.Scorer(), "b": surefoot.Scorer()}, compute_groups=[["a", "b"]])
    for batch in BATCHES:
        apart.update(*batch)
        shared.update(*batch)
    assert plain(apart.compute(), ["a_ece", "b_ece"]) == {"a_ece": expected(bins=3)["ece"], "b_ece": expected()["ece"]}
    assert plain(shared.compute(), prefix="b_") == expected()


def test_a_collection_of_probabilities():
    collection = MetricCollection([surefoot.Scorer(from_logits=False)])
    collection.update(LOGITS.softmax(1), LABELS)
    assert plain(collection.compute()) == expected()


@pytest.mark.filterwarnings("ignore")
def test_lightning_logs_each_form_and_resets_it_between_epochs():
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.all, self.one, self.some = surefoot.Scorer(), surefoot.Scorer(metrics="ece"), surefoot.Scorer()
            self.collection = MetricCollection(
                {name: surefoot.Scorer(metrics=name) for name in expected()}, prefix="c_"
            )

        def validation_step(self, batch, _):
            self.all.update(*batch)
            self.collection.update(*batch)
            self.one(*batch)
            self.some(*batch)
            self.log_dict(self.all)
            self.log_dict(self.collection)
            self.log("one_ece", self.one)
            self.log("one_nll", self.some["nll"], on_step=True, on_epoch=True, prog_bar=True)

    model = Model()
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)
    for rows in (slice(None), slice(50)):
        loader = torch.utils.data.DataLoader(list(zip(LOGITS[rows], LABELS[rows], strict=True)), batch_size=32)
        trainer.validate(model, loader, verbose=False)
        logged = trainer.callback_metrics
        assert [plain(logged, prefix=prefix) for prefix in ("", "c_", "one_")] == [expected(rows)] * 3
    model.validation_step = lambda *_: model.log("several", model.all)
    with pytest.raises(surefoot.InputError, match="log_dict"):
        trainer.validate(model, loader, verbose=False)


WORKER = """
import json, sys, torch, surefoot
rank, folder = int(sys.argv[1]), sys.argv[2]
scorer, lopsided, alone = surefoot.Scorer(), surefoot.Scorer(), surefoot.Scorer(sync_on_compute=False)
assert "torchmetrics" not in sys.modules
torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
batches, found = torch.load(f"{folder}/batches.pt"), {}
for batch in batches[1:] if rank else batches[:1]:
    scorer.update(*batch)
    alone.update(*batch)
if rank == 0:
    lopsided.update(*batches[0])
    found["alone"] = alone.compute()
    from torchmetrics import MetricCollection  # imported after the Scorer was made
    scorer = MetricCollection([scorer])
found |= {"first": scorer.compute(), "again": scorer.compute(), "lopsided": lopsided.compute()}
print(json.dumps({key: {name: float(each[name]) for name in ("ece", "nll")} for key, each in found.items()}))
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_processes_with_uneven_numbers_of_batches(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.save(BATCHES, tmp_path / "batches.pt")
    commands = [[sys.executable, "-c", WORKER, str(rank), str(tmp_path)] for rank in range(2)]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    try:
        first, second = (json.loads(worker.communicate(timeout=150)[0].splitlines()[-1]) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    whole, part = pytest.approx(expected(), abs=1e-5), pytest.approx(expected(slice(50)), abs=1e-5)
    assert first.pop("alone") == part
    assert first == {"first": whole, "again": whole, "lopsided": part}
    assert second == {"first": whole, "again": whole, "lopsided": part}


def test_a_loop_may_fill_the_same_tensors_for_each_batch():
    generator = torch.Generator().manual_seed(0)
    logits, labels = torch.randn(80, 3, generator=generator), torch.randint(3, (80,), generator=generator)
    scorer, buffers = surefoot.Scorer(metrics="nll"), (torch.empty(8, 3), torch.empty(8, dtype=torch.int64))
    for batch in zip(logits.split(8), labels.split(8), strict=True):
        scorer.update(*(buffer.copy_(part) for buffer, part in zip(buffers, batch, strict=True)))
    assert scorer.compute()["nll"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item())
