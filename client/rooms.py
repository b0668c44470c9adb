"""Shared memory that goes along with a request, for the worker to write a large reply into.

A reply's size is a guess from earlier replies to the same form. One that finds too little room comes as frames, so a
wrong guess costs only speed. The memory staked on a guess grows with the replies that have borne it out.
"""

from dataclasses import dataclass

from farm.client.arena import Arena, Slot

_UNPROVEN_BYTES = 64 << 20
_MOST_VOTES = 1024
_MISS = 0.25  # of a vote: a reply without room costs more than room without a reply
_MAX_FORMS = 4096


@dataclass(slots=True)
class Guess:
    size: int
    votes: float = 1
    taken: int = 0  # rooms that requests hold


class Rooms:
    def __init__(self, arena: Arena) -> None:
        self.guesses: dict[bytes | None, Guess] = {}  # by form
        self._arena = arena

    def take(self, guess: Guess) -> Slot | None:
        if guess.taken >= guess.votes + _UNPROVEN_BYTES // guess.size:
            return None
        try:
            slot = self._arena.allocate(guess.size)
        except OSError:
            return None
        guess.taken += 1
        return slot

    def give_back(self, guess: Guess, slot: Slot) -> None:
        guess.taken -= 1
        self._arena.free(slot)

    def learn(self, form: bytes | None, needed: int) -> None:
        guess = self.guesses.get(form)
        if guess is not None and guess.size <= 2 * needed <= 4 * guess.size:
            guess.size, guess.votes = max(guess.size, needed), min(guess.votes + 1, _MOST_VOTES)
        elif guess is not None and needed < guess.size and guess.votes > _MISS:
            guess.votes -= _MISS
        elif needed:
            if len(self.guesses) >= _MAX_FORMS:
                self.guesses.clear()
            self.guesses[form] = Guess(needed)
        else:
            self.guesses.pop(form, None)
