"""The sequences that wait for room: by priority, then with clients taking turns, then by age."""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator

from hotseat_engine.scheduling.sequence import Sequence

Load = Counter[tuple[int, str]]
"""How many sequences run, by priority and client."""


class WaitingQueue:
    def __init__(self) -> None:
        # By priority and client. The client that has waited longest for a turn comes first, and no list is empty.
        self._queues: dict[int, dict[str, list[Sequence]]] = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, sequence: Sequence) -> None:
        queue = self._queues.setdefault(sequence.priority, {}).setdefault(sequence.client, [])
        bisect.insort(queue, sequence, key=lambda each: each.id)
        self._length += 1

    def remove(self, sequence: Sequence) -> None:
        clients = self._queues[sequence.priority]
        clients[sequence.client].remove(sequence)
        self._length -= 1
        if not clients[sequence.client]:
            del clients[sequence.client]
        if not clients:
            del self._queues[sequence.priority]

    def end_turn(self, finished: Sequence) -> None:
        """Puts the client of a sequence that has run behind the other clients."""
        if finished.client in (clients := self._queues.get(finished.priority, {})):
            clients[finished.client] = clients.pop(finished.client)

    def first(self, load: Load) -> Sequence | None:
        """The oldest sequence of the client that runs the fewest, at the most urgent priority that can take a step."""
        for priority in sorted(self._queues):
            best, fewest = None, 0
            for client, queue in self._queues[priority].items():
                running = load[priority, client]
                if (best is None or running < fewest) and (ready := next((s for s in queue if s.can_step), None)):
                    best, fewest = ready, running
                    if not running:
                        break
            if best is not None:
                return best
        return None

    def with_priority(self, priority: int) -> Iterator[Sequence]:
        return (sequence for queue in self._queues.get(priority, {}).values() for sequence in queue)


def shortest_first(sequences: Iterable[Sequence]) -> list[Sequence]:
    """Every client's shortest prompt, then every client's second shortest, and so on."""
    seen, turns = Counter[str](), {}
    for sequence in sorted(sequences, key=lambda each: each.num_unread):
        turns[sequence] = seen[sequence.client]
        seen[sequence.client] += 1
    return sorted(turns, key=turns.__getitem__)
