"""What a client keeps across restarts: named groups of arrays, and its receipts."""

import logging
import os
from pathlib import Path

import msgspec

from fedmq_shared.errors import InputError
from fedmq_shared.protocol.messages import Receipt
from fedmq_shared.storage.durable import privately, replacing
from fedmq_shared.storage.tensor_files import read_tensors, write_tensors
from fedmq_shared.tensors.packing import Tensors
from fedmq_shared.text import decoded

log = logging.getLogger("fedmq")

RECEIPTS_FILE = "receipts.jsonl"
MAX_RECEIPT_BYTES = 2**19


class StoredReceipt(msgspec.Struct):
    """A line of receipts.jsonl, against which an owner can check the aggregator's ledger."""

    run: str = msgspec.field(name="run")
    round: int = msgspec.field(name="round")  # the one that the client joined
    verdict: str = msgspec.field(name="verdict")
    pay: float | None = msgspec.field(name="pay")  # None if the round's terms were not at hand
    hash: str = msgspec.field(name="hash")  # how the hash of its entry begins


class StateStore:
    """A client's folder, with a file for each group of arrays. With no folder, nothing is kept."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._last_hash = b""
        self._receipts_file: Path | None = None  # once its folder is there

    def save(self, group: str, arrays: Tensors) -> None:
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_tensors(self.folder / f"{group}.safetensors", arrays)

    def load(self, group: str, *, once: bool = False, vital: bool = False) -> Tensors:
        """With `once` the file is removed, and with `vital` a damaged one is not made afresh."""
        path = self.folder / f"{group}.safetensors" if self.folder else None
        if path is None or not path.exists():
            return {}
        arrays = read_tensors(path)
        if arrays is None and vital:
            raise InputError(
                f"{path} is damaged, and must not start afresh. Restore it from a copy."
            )
        if arrays is None:
            kept = path.replace(path.with_suffix(".damaged"))
            log.warning("%s is damaged. It is set aside as %s, and made afresh.", path, kept.name)
        elif once:
            path.unlink()
        return arrays or {}

    def run_id(self) -> bytes:
        """The id of the run that the client last took part in, unless it saw that one end."""
        saved = self.load("run")
        return saved["id"].tobytes() if "id" in saved else b""

    def keep_receipt(self, run: bytes, receipt: Receipt) -> None:
        """Store a receipt that has a ledger entry, unless it repeats the last."""
        if receipt.hash and receipt.hash != self._last_hash:
            self._last_hash = receipt.hash
            round_, verdict, pay = receipt.round, receipt.verdict, receipt.pay
            self.add_receipt(StoredReceipt(run.hex(), round_, verdict, pay, receipt.hash.hex()))

    def add_receipt(self, receipt: StoredReceipt) -> None:
        if not self.folder:
            return
        if not self._receipts_file:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._receipts_file = self.folder / RECEIPTS_FILE
        with open(self._receipts_file, "a+b", buffering=0, opener=privately) as file:
            file.seek(max(0, (size := file.tell()) - 1))
            is_torn = file.read(1) not in (b"", b"\n")  # by a power cut
            size += file.write((b"\n" if is_torn else b"") + msgspec.json.encode(receipt) + b"\n")
            if size > MAX_RECEIPT_BYTES:  # a later hash covers every earlier entry
                file.seek(-MAX_RECEIPT_BYTES // 2, os.SEEK_END)
                with replacing(self._receipts_file) as newer:
                    newer.write(file.readall().partition(b"\n")[2])


def read_receipts(folder: Path) -> list[StoredReceipt]:
    """The receipts in a client's folder. A line that a power cut tore is passed over, aloud."""
    file = folder if folder.is_file() else folder / RECEIPTS_FILE
    if not file.is_file():
        raise InputError(
            f"{folder} holds no {RECEIPTS_FILE}. Name the --out folder of a client that has been "
            "paid."
        )
    receipts = []
    for number, line in enumerate(decoded(file.read_bytes(), file).split("\n"), 1):
        try:
            receipts += [msgspec.json.decode(line, type=StoredReceipt)] if line.strip() else []
        except msgspec.DecodeError:
            log.warning("Line %d of %s is damaged, and is not checked.", number, file)
    return receipts
