"""Brings clients up to date with the global model, in as few bytes as possible."""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from fedmq_shared.compression.entropy import MAX_CATCH_UP, pack_patch
from fedmq_shared.compression.patch import Patch, merged
from fedmq_shared.compression.snapshot import pack_snapshot
from fedmq_shared.protocol.messages import PATCH
from fedmq_shared.tensors.layout import Layout, Weights, digest_of_frozen
from fedmq_shared.tensors.packing import pack_tensors

_Start = int | Literal["snapshot", "dense"]
"""What a download builds on: a version, or nothing."""


@dataclass(frozen=True)
class Download:
    """The bytes that take a client to the current version."""

    form: Literal["catch-up", "snapshot", "dense"]
    vector: bytes
    buffers: bytes

    @property
    def size(self) -> int:
        return len(self.vector) + len(self.buffers)


class Distributor:
    """Keeps the recent patches to the public weights, and makes downloads from them."""

    def __init__(self, layout: Layout, public: Weights, *, patched: bool) -> None:
        self.changed_at = dict.fromkeys(public.buffers, 0)
        """The version in which each buffer last changed."""
        self._layout = layout
        self._public = public
        self._patched = patched
        self._version = 0
        self._patches: deque[Patch] = deque()
        self._numbers = 0  # in all of them
        self._cache: dict[_Start, Download] = {}
        self.forget_frozen()

    def add(self, version: int, patch: Patch | None, changed_buffers: Iterable[str]) -> None:
        """Record the step that has just taken the public weights to `version`."""
        self._version = version
        self.changed_at |= dict.fromkeys(changed_buffers, version)
        self._cache.clear()
        if patch is not None:
            self._patches.append(patch)
            self._numbers += _numbers_in(patch)
            # Past that many numbers, a snapshot is about as cheap.
            while self._numbers > 3 * self._layout.size or len(self._patches) > MAX_CATCH_UP:
                self._numbers -= _numbers_in(self._patches.popleft())

    def restart(self, version: int) -> None:
        """Forget the patches, so that every client that is behind gets a snapshot."""
        self._version = version
        self._patches.clear()
        self._numbers = 0
        self._cache.clear()

    def forget_frozen(self) -> None:
        """Note that the frozen tensors have been replaced."""
        self.frozen_digest = digest_of_frozen(self._public.frozen)
        self._frozen = b""

    def frozen_for(self, held: bytes) -> bytes:
        """The frozen tensors, unless the hash that a client has `held` is theirs."""
        if held == self.frozen_digest:
            return b""
        self._frozen = self._frozen or pack_tensors(self._public.frozen)
        return self._frozen

    def download(self, have: int | None, capabilities: Collection[str]) -> Download:
        """The cheapest download that a client which holds version `have` can read."""
        if PATCH not in capabilities:
            return self._cached("dense")
        if have is None or not 0 <= self._version - have <= len(self._patches):
            return self._cached("snapshot")
        return self._cached(have)

    def _cached(self, start: _Start) -> Download:
        if start not in self._cache:
            match start:
                case "dense":
                    self._cache[start] = self._dense()
                case "snapshot":
                    self._cache[start] = self._snapshot()
                case have:
                    self._cache[start] = self._catch_up(have)
        return self._cache[start]

    def _catch_up(self, have: int) -> Download:
        missed = list(self._patches)[len(self._patches) - (self._version - have) :]
        if not all(patch.can_merge for patch in missed):
            packed = b"".join(map(pack_patch, missed))
        elif patch := merged(missed, self._layout.size):
            packed = pack_patch(patch)
        else:
            return self._cached("snapshot")
        buffers = {k: v for k, v in self._public.buffers.items() if self.changed_at[k] > have}
        catch_up = Download("catch-up", packed, pack_tensors(buffers))
        if len(packed) < self._layout.size // 2:  # no snapshot is that small
            return catch_up
        return min(catch_up, self._cached("snapshot"), key=lambda download: download.size)

    def _snapshot(self) -> Download:
        if self._patched and (packed := pack_snapshot(self._public.vector, self._layout)):
            return Download("snapshot", packed, pack_tensors(self._public.buffers))
        return self._cached("dense")

    def _dense(self) -> Download:
        trained = self._layout.split(self._public.vector)
        return Download("dense", pack_tensors(trained), pack_tensors(self._public.buffers))


def _numbers_in(patch: Patch) -> int:
    """Its size in sparse entries, each of which takes the bytes of four numbers of a factor."""
    return len(patch.indices) + sum(each.left.size + each.right.size for each in patch.factors) // 4
